"""ONNX Runtime's session, on a model that is rewritten as it opens."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .. import _native
from ..kernels.errors import DataError, KernelpickWarning
from ..selector.bundle.gathering import bundle_for_this_processor
from ..selector.workloads.onnx_samples import DATA_FOLDER
from ._files import ModelFile
from ._rewriting import check_budget, rewrite

BUNDLE = "kernelpick.bundle"
# Azure's provider is listed first among the available ones, but runs none of a model's layers.
_ON_THE_CPU = "CPUExecutionProvider", "AzureExecutionProvider"


def library_path() -> str:
    """The library that runs a rewritten model, for `SessionOptions.register_custom_ops_library`."""
    return str(Path(_native.__file__).with_name("libkernelpick_onnxruntime.so"))


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Takes what ONNX Runtime's does. `max_error` is the relative error that a layer may have."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        max_error: float | None = None,
        **kwargs: Any,
    ) -> None:
        check_budget(max_error)
        options = sess_options or onnxruntime.SessionOptions()
        _register(options)
        replaced = set[str]()
        while True:
            model, folded, obstacle = path_or_bytes, set[str](), ""
            try:
                _check(model, options, providers)
                model, folded = self._rewritten(model, options, max_error, replaced)
            except DataError as error:
                obstacle = str(error)  # If the model is damaged, ONNX Runtime says so next.
            super().__init__(model, options, providers, provider_options, **kwargs)
            if not (found := _given_anew(self.get_session_options(), folded)):
                break
            replaced |= found
        if obstacle:
            message = f"ONNX Runtime runs the whole model: {obstacle}"
            warnings.warn(message, KernelpickWarning, stacklevel=2)

    def _rewritten(
        self, model: Any, options: Any, max_error: float | None, replaced: set[str]
    ) -> tuple[Any, set[str]]:
        """The model to open, and the initializers whose values the rewriting relied on."""
        folder = _entry(options, DATA_FOLDER)
        source = model if isinstance(model, bytes) else Path(model)
        file = ModelFile(source, None if folder is None else Path(folder))
        account = rewrite(file, max_error, variables=replaced)
        if not account.stretches and not (account.earlier and max_error is not None):
            return model, set()
        if file.is_one_file:
            return file.as_bytes(), file.names_read
        file.save(path := folder_for(self) / "model.onnx")
        return path, file.names_read


def folder_for(owner: object) -> Path:
    """A temporary folder that lasts as long as its owner."""
    folder = tempfile.mkdtemp(prefix="kernelpick-")
    weakref.finalize(owner, _remove, folder, os.getpid())
    return Path(folder)


def _remove(folder: str, maker: int) -> None:
    if os.getpid() == maker:  # A forked worker that ends leaves it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def _given_anew(options_copy: Any, names: set[str]) -> set[str]:
    """Those that the user gave to `add_initializer`, which only adding them again shows."""
    value, found = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1)), set[str]()
    for name in filter(None, names):
        try:
            options_copy.add_initializer(name, value)
        except RuntimeError:
            found.add(name)
    return found


def _entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # It has no other way to say that there is none.
        return None


def _check(model: Any, options: Any, providers: Sequence[Any] | None) -> None:
    """Raises DataError if the session is one that the kernels cannot serve."""
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    first = next((name for name in names if name in onnxruntime.get_available_providers()), None)
    if first and first not in _ON_THE_CPU:
        raise DataError(f"the kernels run on the CPU, and {first} comes first")
    if not providers and options.has_providers():
        raise DataError("the kernels run on the CPU, and the options name their own providers")
    is_ort = model[4:8] == b"ORTM" if isinstance(model, bytes) else Path(model).suffix == ".ort"
    if is_ort or _entry(options, "session.load_model_format") == "ORT":
        raise DataError("a model in the ORT format cannot be rewritten")


def _register(options: Any) -> None:
    """The library reads its settings as it is registered. Those that the user gave stay."""
    if _entry(options, "kernelpick.registration") is not None:
        return
    if _entry(options, BUNDLE) is None and (bundle := bundle_for_this_processor()):
        (path := folder_for(options) / "tune.bundle").write_bytes(bundle)
        options.add_session_config_entry(BUNDLE, str(path))
    options.register_custom_ops_library(library_path())
