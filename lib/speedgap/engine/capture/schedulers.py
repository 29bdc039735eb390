"""PyTorch's own learning-rate schedulers, which the host program runs as they are, in all their phases."""

from typing import Any

from speedgap.engine import internals, places
from speedgap.engine.capture import optimizers
from speedgap.engine.capture.heap import is_library
from speedgap.engine.capture.objects import Objects


def is_stock(scheduler: Any) -> bool:
    """Whether it calls nothing of the user's, such as `LambdaLR`'s function."""
    fields = [x for field in vars(scheduler).values() for x in (field if type(field) is list else [field])]
    children = getattr(scheduler, internals.SCHEDULER_CHILDREN, ())
    return is_library(type(scheduler)) and not any(map(callable, fields)) and all(map(is_stock, children))


def step(objects: Objects, function: Any, scheduler: Any, args: Any, kwargs: dict[str, Any]) -> None:
    host, place = objects.host, places.schedule(scheduler)
    groups = optimizers.groups_of(objects, objects.attribute(scheduler, "optimizer"))
    host.will_change(id(scheduler), place)
    host.line(f"undo.append(({host.constant(place.put)}, {host.constant(place.get)}()))")
    host.look_into(function, scheduler, *args, **kwargs)
    for namespace in (*places.namespaces_of(scheduler), *(group for group, _ in groups)):
        objects.heap.forget(namespace)
