"""The search for the first wrong op, stage by stage in the order in which they run."""

from __future__ import annotations

import torch

from fusewright.debug.derivatives import check_gradients
from fusewright.debug.importing import check_import, lowered_calls
from fusewright.debug.stages import Progress, examine
from fusewright.debug.subject import Divergence, Subject
from fusewright.torch_private import without_autocast


def first_divergence(
    subject: Subject, *, gradients: bool = False, progress: Progress = lambda _: None
) -> Divergence | None:
    with torch.no_grad(), without_autocast():
        progress("checking the import")
        recording = subject.recording
        calls = [] if recording is None else list(lowered_calls(recording, subject.arguments))
        found = check_import(calls) or examine(subject, progress)
        return check_gradients(subject, calls, progress) if gradients and not found else found
