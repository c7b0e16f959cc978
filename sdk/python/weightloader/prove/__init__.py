"""Proves a plugin right: runs a plain decoder on its tensors, and compares with transformers.

python -m weightloader.prove MODEL --plugin ./acme.so
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

import torch
import transformers
from torch import Tensor

from .. import ModelError, UsageError, Weights, load
from .._options import PathLike, Report
from ._rank import Rank, UnsupportedError
from ._ranks import ranks_of, run_together

__all__ = ["prove"]

# Of the largest logit. fp32 sums in another order differ by about a hundredth of this.
_TOLERANCE = 2e-4
_TOWERS = ("vision.", "audio.", "projector.")


def prove(
    model: PathLike,
    *,
    plugin: PathLike | None = None,
    tp: int | None = None,
    tokens: int = 32,
    trust_remote_code: bool = False,
) -> Report:
    """Compares logits on the CPU in fp32: whole, at `tp`, and with experts dealt to the ranks.

    The report has `plugin`, `runs` and `notes` on what the comparison cannot show. A run has `tp`,
    `ep`, a `result` ("same", "different" or "not run"), `difference` and `message`. The report's
    own `result` is the worst of them.
    """
    if tokens < 2 or (tp is not None and tp < 2):
        raise UsageError("tokens and tp must each be at least 2")

    def loaded(tp: int, ep: int) -> Weights:
        return load(model, plugin=plugin, layout="fused", dtype="fp32", device="cpu", tp=tp, ep=ep)

    whole = loaded(1, 1)
    (rank,) = ranks_of(whole, 1)
    report: Report = {"plugin": whole.info["plugin"], "runs": [], "notes": []}
    if rank.value("position_encoding") == "learned":
        tokens = min(tokens, rank.value("max_positions", tokens))
    text = torch.randint(rank.model["vocab"], (tokens,), generator=torch.Generator().manual_seed(0))
    try:
        expected, text = _reference(model, text, trust_remote_code)
    except UnsupportedError as error:
        return report | {"result": "not run", "runs": [_run(1, 1, "not run", str(error))]}

    runs = [_compare([rank], text, expected)]
    if runs[0]["result"] == "same":  # or the splits would only repeat it
        report["notes"] = list(_blind_spots(rank, tokens))
        tp = tp or next((n for n in range(2, 9) if rank.model["heads"] % n == 0), 2)
        for ep in (1, tp) if rank.value("experts") else (1,):
            try:
                runs.append(_compare(ranks_of(loaded(tp, ep), ep), text, expected))
            except ModelError as error:
                runs.append(_run(tp, ep, "not run", str(error)))
    worst = max((run["result"] for run in runs), key=["same", "not run", "different"].index)
    return report | {"result": worst, "runs": runs}


def _reference(model: PathLike, text: Tensor, trust_remote_code: bool) -> tuple[Tensor, Tensor]:
    """transformers' logits, and the text that gave them: it has no token that stands for a file."""
    options = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(os.fspath(model), **options)
        wraps = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = getattr(transformers, "AutoModelFor" + ("ImageTextToText" if wraps else "CausalLM"))
        live, found = auto.from_pretrained(
            os.fspath(model),
            dtype=torch.float32,
            attn_implementation="eager",  # the others leave out soft caps
            output_loading_info=True,
            **options,
        )
        if found["missing_keys"]:
            raise ValueError(f"it would invent {_listed(found['missing_keys'])}")
        marks = {
            token
            for key, token in config.to_dict().items()
            if re.fullmatch(r"(image|video|audio)_token_(id|index)", key)
        }
        text = torch.tensor([token for token in text.tolist() if token not in marks])
        with torch.no_grad():
            return live(input_ids=text[None], use_cache=False).logits[0], text
    except Exception as error:  # transformers' failures have no common base
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"transformers cannot run the model: {cause}") from error


def _run(tp: int, ep: int, result: str, message: str, difference: float | None = None) -> Report:
    return {"tp": tp, "ep": ep, "result": result, "difference": difference, "message": message}


def _compare(ranks: list[Rank], text: Tensor, expected: Tensor) -> Report:
    tp, ep = ranks[0].tp, ranks[0].ep
    if not expected.isfinite().all() or not expected.any():
        return _run(tp, ep, "not run", "transformers' logits are all zero, or not finite")
    try:
        logits = torch.stack(run_together(ranks, text))
        error = (logits - expected).abs().nan_to_num().max() / expected.abs().max()
    except UnsupportedError as cause:
        return _run(tp, ep, "not run", str(cause))
    except KeyError as key:
        return _run(tp, ep, "different", f"the description lacks {key}")
    except (RuntimeError, IndexError, TypeError, ValueError) as cause:
        return _run(tp, ep, "different", f"the tensors do not fit the description: {cause}")
    if unknown := [name for name in _unused(ranks[0]) if not name.startswith(_TOWERS)]:
        return _run(tp, ep, "not run", f"the decoder has no use for {_listed(unknown)}")
    if not logits.isfinite().all():
        return _run(tp, ep, "different", "the decoder's logits are not finite")
    difference = float(error)
    result = "same" if difference <= _TOLERANCE else "different"
    return _run(tp, ep, result, f"logits differ by {difference:.1e} of the largest", difference)


def _unused(rank: Rank) -> list[str]:
    return [name for name in rank.tensors if name not in rank.used]


def _blind_spots(rank: Rank, tokens: int) -> Iterable[str]:
    if towers := _unused(rank):
        yield f"only text was run, which leaves out {len(towers)} tensors of the towers"
    tensors = ((name, rank.tensors[name]) for name in rank.used)
    if flat := [name for name, x in tensors if x.numel() > 1 and x.min() == x.max()]:
        yield f"a mix-up would not show where all values are equal, as in {_listed(flat)}"
    layers = [rank.layer(number) for number in range(rank.model["layers"])]
    for key in ("window", "chunk", "temperature_floor"):
        if (longest := max(layer.value(key, 0) for layer in layers)) >= tokens:
            yield f"{tokens} tokens do not pass the {key} of {longest}; --tokens sets their number"


def _listed(names: Iterable[str]) -> str:
    """A few of them, with one name for all layers."""
    kinds = sorted({re.sub(r"\.\d+\.", ".N.", name) for name in names})
    return ", ".join(kinds[:4]) + (f" and {len(kinds) - 4} more" if len(kinds) > 4 else "")
