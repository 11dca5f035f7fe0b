"""One ONNX graph, loaded on the execution provider that the caller asked for."""

from pathlib import Path
from typing import Any, Literal, get_args

from numpy.typing import NDArray

from fastkge_export.errors import ExportError

Provider = Literal["auto", "cpu", "cuda"]

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_ERRORS_ONLY = 3


class Session:
    def __init__(self, path: Path, provider: Provider, threads: int | None, cache: bool) -> None:
        if provider not in get_args(Provider):
            raise ExportError(f"provider must be auto, cpu or cuda, not {provider!r}")
        # Training imports this package for its index of answers, and needs no ONNX Runtime.
        try:
            import onnxruntime
        except ModuleNotFoundError as error:
            raise ExportError("serving needs ONNX Runtime: install onnxruntime or onnxruntime-gpu") from error

        providers: list[tuple[str, dict[str, str]]] = [(_CPU, {})]
        if provider != "cpu" and _CUDA in onnxruntime.get_available_providers():
            # TF32, the provider's default, keeps three digits of a score.
            providers.insert(0, (_CUDA, {"use_tf32": "0"}))
        elif provider == "cuda":
            raise ExportError("this ONNX Runtime has no CUDA provider: replace it with onnxruntime-gpu")

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = _ERRORS_ONLY
        # Folding constants widens a lifted table, and packing copies a table into the CPU kernels' layout.
        options.add_session_config_entry("session.disable_prepacking", "0" if cache else "1")
        disabled = set() if cache else {"ConstantFolding"}
        self._session = onnxruntime.InferenceSession(
            str(path), options, providers=providers, disabled_optimizers=disabled
        )
        # ONNX Runtime moves to the CPU by itself when CUDA fails, both at load and in a run.
        self._session.disable_fallback()
        self.provider: Provider = "cuda" if _CUDA in self._session.get_providers() else "cpu"
        if provider == "cuda" and self.provider != "cuda":
            raise ExportError(
                "ONNX Runtime could not start its CUDA provider: it needs a GPU, a driver, and the CUDA and "
                "cuDNN libraries that its build names"
            )
        self._to_value = onnxruntime.OrtValue.ortvalue_from_numpy
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        outputs: list[NDArray[Any]]
        if self.provider == "cpu":
            outputs = self._session.run(self._outputs, inputs)
            return outputs
        # A binding for each call, so that threads can share the session.
        binding = self._session.io_binding()
        for name, array in inputs.items():
            # `bind_cpu_input` refuses an optional input.
            binding.bind_ortvalue_input(name, self._to_value(array))
        for name in self._outputs:
            binding.bind_output(name, "cuda")
        self._session.run_with_iobinding(binding)
        outputs = binding.copy_outputs_to_cpu()
        return outputs
