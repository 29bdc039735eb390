import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from speedgap import check_equal
from speedgap.questions import actor, autoencoder, ddqn
from speedgap.questions.autoencoder.images import load_faces


def test_the_models_have_the_posts_sizes():
    models = (ddqn.QNetwork(), autoencoder.network(1), autoencoder.network(2), actor.Actor())
    assert [sum(w.numel() for w in model.parameters()) for model in models] == [
        325_624,
        14_991,
        14_991,
        5_126,
    ]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(5, 20), st.integers(5, 20), st.sampled_from([1, 2]))
def test_padding_matches_tensorflow_at_any_image_size(height, width, stride):
    pytest.importorskip("tensorflow")
    from speedgap.questions.autoencoder import tensorflow_twin

    model, images = autoencoder.network(stride), torch.rand(2, 1, height, width)
    assert check_equal(model(images), tensorflow_twin.forward(model, images, stride))


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("compressed", [False, True])
def test_faces_load_person_by_person(tmp_path, dtype, compressed):
    faces = np.zeros((2016, 3, 2), dtype)
    faces[49, 1, 1] = 255
    scipy.io.savemat(tmp_path / "é faces.mat", {"Y": faces}, do_compression=compressed)
    images = load_faces(tmp_path / "é faces.mat")
    assert images.shape == (6, 1, 42, 48) and images[4, 0, 1, 1] == images.sum() == 1


def test_bad_face_files_are_named(tmp_path):
    path = tmp_path / "faces.mat"
    for content, message in (({"X": np.ones(1)}, "found no Y"), ({"Y": np.ones((3, 3))}, r"shape \(3, 3\)")):
        scipy.io.savemat(path, content)
        with pytest.raises(ValueError, match=message):
            load_faces(path)
    path.write_text("<html>")
    with pytest.raises(ValueError, match="not a MATLAB file"):
        load_faces(path)
