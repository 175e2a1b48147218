"""The command ``export``."""

from pathlib import Path

from torchsig.model.checkpoint import load
from torchsig.outputs.paths import check_not_inputs, parse_output_file


def export_model(ckpt_path: str, output: str = "model.onnx", shapes: list[list[int]] | None = None) -> None:
    """Write a trained model as ONNX, for the image shapes that its preprocessing produces.

    Args:
        ckpt_path: The model's checkpoint.
        output: The .onnx file.
        shapes: The heights and widths of the input images, such as [[480,640]]. By default, the training shapes.
    """
    from torchsig.onnx import export_onnx

    output_path = parse_output_file(output, [".onnx"])
    checkpoint_path = Path(ckpt_path).expanduser()
    check_not_inputs([output_path], [checkpoint_path])
    export_onnx(load(checkpoint_path), output_path, shapes)
    print(f"Wrote {output}")
