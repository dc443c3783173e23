"""The modes and options of scripts that were written for Inductor."""

import pytest
import torch

from fusewright.frontend import settings
from fusewright.frontend.settings import Settings, settings_for


@pytest.fixture(autouse=True)
def _unwarned():
    settings._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("mode", "options", "expected", "warning"),
    [
        ("max-autotune", None, Settings(cuda_graphs=True), "runs as mode='reduce-overhead'"),
        ("max-autotune-no-cudagraphs", None, Settings(), "runs as mode='default'"),
        (None, {"triton.cudagraphs": True}, Settings(cuda_graphs=True), None),
        (None, {"fallback_random": True}, Settings(fuse_random=False), None),
        (
            None,
            {"shape_padding": True, "max_autotune": True},
            Settings(),
            "max_autotune, shape_pad",
        ),
    ],
)
def test_they_map_to_ours_with_one_warning_where_they_differ(
    mode, options, expected, warning, caplog
):
    assert settings_for(mode, options) == settings_for(mode, options) == expected
    assert [warning in x.message for x in caplog.records] == [True] * bool(warning)


def test_a_script_with_max_autotune_runs(device, caplog):
    ours = torch.compile(lambda x: x.sin() + 1, backend="fusewright", mode="max-autotune")
    for x in torch.randn(3, 4, device=device):
        torch.testing.assert_close(ours(x), x.sin() + 1)
    assert caplog.text.count("nothing to tune") == 1
