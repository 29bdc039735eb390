"""A captured cell, compiled: the loops over time, and the whole-sequence products before and after them."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speedgap.engine.scan.cell import Step
from speedgap.engine.scan.repeated import Repeated, Track
from speedgap.engine.scan.storage import Sequences, as_matrix
from speedgap.engine.scan.whole import Role, WholeProduct


def _at(track: Track, step: int) -> Track:
    return track[0] + step * track[1], track[1]


def _backwards(track: Track, length: int) -> Track:
    return _at(track, length - 1)[0], -track[1]


class CompiledCell:
    # What differs on a GPU.
    loop, sequences, product = Repeated, Sequences, WholeProduct

    def __init__(self, forward: Step, backward: Step | None, members: int, name: str) -> None:
        self.members, self.lock = members, threading.Lock()
        self.kept = self.sequences(forward.slots, forward.row_widths())
        self.forward_loop = self.loop(forward.trace, forward.tracked, forward.given, name)
        self.projections = [
            self.product(piece, forward, tap.result, Role.ADD if count else Role.SET, name)
            for tap in forward.taps
            for count, piece in enumerate(piece for piece in tap.pieces if piece.hoisted)
        ]
        if backward:
            self._compile_backward(backward, name)

    def _compile_backward(self, step: Step, name: str) -> None:
        self.carried, self.gradient_of, self.summed = step.carried, step.gradient_of, step.summed
        self.backward_loop = self.loop(step.trace, step.tracked, step.given, name)
        examples, widths = {}, defaultdict[int, int](int)
        for slot, sequence in step.gradient_of.items():
            examples[sequence] = step.slots[slot]
            widths[sequence] = max(widths[sequence], step.row_widths()[slot])
        # The last sequence gathers the gradient of xs.
        self.gradients = self.sequences(
            [*examples.values(), step.slots[0]], [*widths.values(), step.row_widths()[0]]
        )
        pieces = [(p, tap.result) for tap in step.taps for p in tap.pieces if tap.result in step.gradient_of]
        self.to_weights = [self.product(p, step, at, Role.TO_WEIGHT, name) for p, at in pieces if p.to_weight]
        self.to_biases = [
            (step.given.index(tap.bias), step.gradient_of[tap.result])
            for tap in step.taps
            if tap.bias and tap.result in step.gradient_of
        ]
        self.to_inputs = [
            self.product(p, step, at, Role.TO_INPUT, name) for p, at in pieces if p.hoisted and p.to_source
        ]

    def forward(
        self, xs: Tensor, state: Sequence[Tensor], given: Sequence[Any]
    ) -> tuple[Tensor, list[Tensor]] | None:
        """What the backward pass needs, then the outputs and the last state; None if an assumption fails."""
        length, kept, members = xs.shape[0], self.kept, range(1, 1 + self.members)
        tracks = kept.tracks(lease := kept.lease(length), length)
        kept.clear_margins(tracks, length)
        for track, tensor in zip(tracks, (xs, *state), strict=False):
            kept.write(track, tensor)
        with self.lock:
            for product in self.projections:
                product.run(
                    length, (lease, tracks[0]), (lease, tracks[product.result]), given[product.weight]
                )
            if not self.forward_loop.run(
                length, [*tracks, *(_at(tracks[n], 1) for n in members), *_steady(given)]
            ):
                return None
        results = [
            kept.read(_at(tracks[1], 1), 1, length),
            *(kept.read(_at(tracks[n], length), n) for n in members),
        ]
        kept.clear_margins(tracks, length)
        return lease, results

    def inputs(self, lease: Tensor, length: int) -> list[Tensor]:
        """Copies of `xs` and the first state, as the forward pass was given them."""
        tracks = self.kept.tracks(lease, length)
        state = [self.kept.read(tracks[n], n) for n in range(1, 1 + self.members)]
        return [self.kept.read(tracks[0], 0, length), *state]

    def backward(
        self, lease: Tensor, length: int, given: Sequence[Any], seeds: Sequence[Any], wants_xs: bool
    ) -> list[Any] | None:
        """Gradients of xs, the state and `given`, from those of the outputs and the last state; or None."""
        kept, examples = self.kept.tracks(lease, length), self.kept.examples
        tracks = self.gradients.tracks(scratch := self.gradients.lease(length), length)
        self.gradients.clear_margins(tracks, length)
        carries = {n: torch.zeros_like(examples[1 + n]) for n in self.carried}
        for n, carry in carries.items():
            if seeds[1 + n] is not None:
                carry.copy_(seeds[1 + n])
        from_outputs = torch.zeros_like(examples[1]) if seeds[0] is None else self.kept.plain(seeds[0])
        weights = {*self.summed, *(product.weight for product in self.to_weights)}
        weights.update(bias for bias, _ in self.to_biases)
        sums = {n: torch.zeros_like(given[n]) for n in weights}
        moving = [_backwards(track, length) for track in kept]
        moving += [(carry.data_ptr(), 0) for carry in carries.values()]
        moving.append(
            _backwards((from_outputs.data_ptr(), 0 if seeds[0] is None else examples[1].nbytes), length)
        )
        moving += [_backwards(track, length) for track in tracks[:-1]]
        with self.lock:
            moving += [(sums[n].data_ptr(), 0) for n in self.summed]
            if not self.backward_loop.run(length, [*moving, *_steady(given)]):
                return None
            for product in self.to_weights:
                gradient = scratch, tracks[self.gradient_of[product.result]]
                product.run(length, (lease, kept[product.piece.source]), gradient, sums[product.weight])
            for bias, sequence in self.to_biases:
                start, step = tracks[sequence]
                rows = length * step // given[bias].nbytes
                sums[bias].add_(as_matrix(scratch, start, rows, len(given[bias]), given[bias].dtype).sum(0))
            to_xs = self._to_xs(scratch, tracks, length, given) if wants_xs else None
        return [to_xs, *map(carries.get, range(self.members)), *map(sums.get, range(len(given)))]

    def _to_xs(
        self, scratch: Tensor, tracks: list[Track], length: int, given: Sequence[Any]
    ) -> Tensor | None:
        total, size = tracks[-1], length * tracks[-1][1]
        if 0 in self.gradient_of:
            self.gradients.move(total[0], tracks[self.gradient_of[0]][0], size)
        elif self.to_inputs:
            self.gradients.clear(total[0], size)
        else:
            return None
        for product in self.to_inputs:
            gradient = scratch, tracks[self.gradient_of[product.result]]
            product.run(length, (scratch, total), gradient, given[product.weight])
        return self.gradients.read(total, -1, length)


def _steady(given: Sequence[Any]) -> list[Any]:
    return [(x.data_ptr(), 0) if isinstance(x, Tensor) else x for x in given]
