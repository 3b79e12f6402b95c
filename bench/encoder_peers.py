"""Runs a vision model in ONNX Runtime and in OpenVINO, for the races of test_encoder.py.

Each has one thread for an image, as our encoder has, and is called by as many threads at once as torch would use.
"""

import queue
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvqa_kernels._core import native

# OpenVINO and NNCF report their use to their makers unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
OPENVINO_BATCH_SIZE = 4  # which is a little faster than single images; ONNX Runtime gains nothing from batches


class Peer(NamedTuple):
    """Another runtime's model, which can take the place of `Encoder.model`."""

    run: Callable[[np.ndarray], Sequence[np.ndarray]]
    batch_size: int = 1

    def __call__(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return the patches and the summary of a batch of normalised pixels."""
        return tuple(map(torch.from_numpy, self.run(pixels.numpy())))


class _Outputs(torch.nn.Module):
    """A vision model that returns a plain tuple, for the ONNX exporter."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixel_values=pixels)
        return output.last_hidden_state, output.pooler_output


def export(model: Any, folder: Path, batch_size: int = 1) -> Path:
    """Write one of transformers' models to ONNX, with fixed shapes, which suit both runtimes best."""
    import onnx

    side = model.config.image_size
    program = torch.onnx.export(_Outputs(model).eval(), (torch.zeros(batch_size, 3, side, side),), verbose=False)
    assert program is not None
    graph = program.model_proto
    del graph.graph.value_info[:]  # ONNX Runtime's quantiser transposes some weights, and would find these shapes stale
    path = folder / f"batch-{batch_size}.onnx"
    onnx.save(graph, path)
    return path


def in_onnx_runtime(path: Path) -> Peer:
    """Load an ONNX file of single images in ONNX Runtime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return Peer(lambda pixels: session.run(None, {"pixels": pixels}))


def in_openvino(model: Any, batch_size: int) -> Peer:
    """Compile an ONNX file, or a model of OpenVINO's own. Its floats are in bfloat16 where that is native."""
    import openvino

    threads = torch.get_num_threads()
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": threads})
    idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(threads):
        idle_requests.put(compiled.create_infer_request())

    def run(pixels: np.ndarray) -> Sequence[np.ndarray]:
        request = idle_requests.get()
        try:
            return request.infer(pixels).to_tuple()
        finally:
            idle_requests.put(request)

    return Peer(run, batch_size)


def onnx_runtime_in_int8(model: Any, folder: Path, calibration: Tensor) -> dict[str, Peer]:
    """Return ONNX Runtime's two fastest int8 models, and its most precise. None needs the calibration images."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    original = export(model, folder)
    quantised = folder / "quantised.onnx"
    native.load_cpu()
    # Without an instruction for products of bytes, its sums of 16 bits overflow unless the weights have only 7 bits.
    reduce_range = not native.byte_instruction()
    peers = {}
    for name, per_channel in {"by tensor": False, "by channel": True}.items():
        quantize_dynamic(original, quantised, ["MatMul"], per_channel=per_channel, reduce_range=reduce_range)
        peers[name] = in_onnx_runtime(quantised)
    # Accuracy level 4 multiplies in int8.
    by_block = MatMulNBitsQuantizer(str(original), bits=8, block_size=128, is_symmetric=True, accuracy_level=4)
    by_block.process()
    by_block.model.save_model_to_file(str(quantised))
    peers["by block"] = in_onnx_runtime(quantised)
    return peers


def openvino_in_int8(model: Any, folder: Path, calibration: Tensor) -> dict[str, Peer]:
    """Return OpenVINO's fastest int8 model, which is calibrated on normalised pixels, and its most precise."""
    import nncf
    import openvino

    original = export(model, folder, OPENVINO_BATCH_SIZE)
    read = openvino.Core().read_model
    batches = nncf.Dataset([batch.numpy() for batch in calibration.split(OPENVINO_BATCH_SIZE)])
    calibrated = nncf.quantize(read(original), batches, model_type=nncf.ModelType.TRANSFORMER)
    compressed = nncf.compress_weights(read(original), mode=nncf.CompressWeightsMode.INT8_ASYM)
    return {
        "calibrated": in_openvino(calibrated, OPENVINO_BATCH_SIZE),
        "int8 weights": in_openvino(compressed, OPENVINO_BATCH_SIZE),
    }
