"""vLLM's model loader, on the recorder."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

from .._errors import UsageError
from .._options import Options
from .._stored import list_tensors
from ..torch import Recorder, iter_tensors
from ._completeness import ZeroedMemory, comes_from_main_model, require_filled

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.weightloader")

_VLLMS_CHOICE = {
    "dtype": "--dtype",
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "ep": "--enable-expert-parallel",
    **dict.fromkeys(("layout", "rank", "device", "max_memory"), "own options"),
}
_INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}
# For each model that a `url` filled, the name that the URL stood for. A reload has a new loader.
_replaced_by_url: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()


class WeightLoader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        extra = load_config.model_loader_extra_config or {}
        if not isinstance(extra, dict):
            raise UsageError("--model-loader-extra-config must be a JSON object")
        self._options = {key.replace("-", "_"): value for key, value in extra.items()}
        self._url = self._options.pop("url", None)
        self._optional = self._options.pop("optional", ())
        for key in self._options.keys() & _VLLMS_CHOICE.keys():
            raise UsageError(
                f"--model-loader-extra-config takes no {key}: vLLM's {_VLLMS_CHOICE[key]} set that"
            )
        Options(self._options)  # a wrong one fails before the model is built
        self._zeroed = ZeroedMemory()

        # The default loader knows hub names, revisions, --download-dir and which files to take.
        defaults = copy.copy(load_config)
        defaults.load_format, defaults.model_loader_extra_config = "auto", {}
        self._default = DefaultModelLoader(defaults)

    def download_model(self, model_config: Any) -> None:
        if not self._url:
            self._default.download_model(model_config)

    def create_model(
        self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        speculative = vllm_config.speculative_config
        if model_config.runner_type == "draft" and not speculative.draft_load_config:
            # It has inherited options that name the main model's files.
            self._options.pop("lora", None)
            if model_config.model != speculative.target_model_config.model:
                self._url = None
        if self._url and model_config.runner_type != "draft":
            self._untie_stored_head(model_config)
        with self._zeroed:
            return super().create_model(vllm_config, model_config, *args, **kwargs)

    def _untie_stored_head(self, model_config: Any) -> None:
        """vLLM lets a stored head overrule `tie_word_embeddings`, but looks for one only in its
        model argument. After the load it ties the two again if they are equal."""
        config = model_config.hf_config
        if not getattr(config, "tie_word_embeddings", False):
            return
        if any(
            name.endswith("lm_head.weight") for name in list_tensors(self._url, **self._options)
        ):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            model_config.word_embeddings_untied_by_checkpoint = True

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        with Recorder(model, optional=self._optional, strict=False) as recorder:
            loaded = model.load_weights(self._weights(model_config, model, recorder.stand_ins))
        gaps = recorder.gaps
        if model_config.runner_type == "draft":
            gaps = [gap for gap in gaps if not comes_from_main_model(model, gap)]
        require_filled(model, gaps, loaded, self._zeroed)
        report = recorder.report
        logger.info(
            "Loading weights took %.2f seconds, and read %d bytes from storage%s",
            report["seconds"],
            report["bytes_read"],
            " (through the server)" if report["server"] else "",
        )

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """For reloads, where vLLM runs the loop itself: nothing could run the notes at its end."""
        return self._weights(model_config, model, iter_tensors)

    def _weights(
        self,
        model_config: Any,
        model: torch.nn.Module,
        read: Callable[..., Iterator[tuple[str, torch.Tensor]]],
    ) -> Iterator[tuple[str, torch.Tensor]]:
        primary = DefaultModelLoader.Source(
            model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
        )
        name = model_config.model  # which a reload with `weights_path` changes
        if self._url and _replaced_by_url.setdefault(model, name) == name:
            paths = [self._url]
        else:
            paths = [name] if "://" in name else self._locate(primary)
        if len(paths) > 1 and self._options.get("lora"):
            raise UsageError(f"an adapter needs an index of the weights in {name}")
        for path in paths:
            yield from read(path, **self._options)
        for source in getattr(model, "secondary_weights", ()):
            for path in self._locate(source):
                tensors = read(path, **{**self._options, "lora": None})
                yield from ((source.prefix + key, tensor) for key, tensor in tensors)

    def _locate(self, source: Any) -> list[str]:
        """Downloads as vLLM does, and names the same files: as one model if it can."""
        folder, files, *_ = self._default._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        names = sorted(map(os.path.basename, files))
        if names == ["model.safetensors"]:
            return [folder]
        index = _INDEXES.get(os.path.splitext(names[0])[1], "")
        if names[0].startswith("consolidated"):
            index = "consolidated.safetensors.index.json"
        index = os.path.join(folder, index)
        if source.allow_patterns_overrides is None and os.path.isfile(index):
            return [index]
        return sorted(files)
