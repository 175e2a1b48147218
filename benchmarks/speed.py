"""Time each public interface and its fastest peer: ``python -m benchmarks.speed``. Requires Linux."""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch

import torchsig
from benchmarks import default_model, interfaces, layers
from benchmarks.baseline import ReferenceSignature
from benchmarks.peers import CASES
from benchmarks.tables import print_table
from benchmarks.timing import BatchCall, ResultRow, convert_to_tensor, create_sample_arrays, time_interleaved_calls
from torchsig.internals import raise_mmap_threshold

PARTS = ("default", "signature", "layers", "files", "start-up", "scale")
CONFIGURATION_COLUMNS = ["layer", "size", "dtype", "threads", "batch"]


def measure_signature(device: str) -> Iterator[ResultRow]:
    """Time ``HermiteSignature`` on 320×320 images, and on a CPU also ``ReferenceSignature``."""
    arrays = create_sample_arrays(32 if device == "cpu" else 256, 320, 320)
    images = convert_to_tensor(arrays).to(device)
    eager_signature = torchsig.HermiteSignature()
    compiled_signature = torchsig.HermiteSignature()
    compiled_signature.compile()
    calls = {}
    if device == "cpu":
        reference_signature = ReferenceSignature()
        calls["baseline"] = BatchCall(lambda: [reference_signature(array) for array in arrays[:4]], 4)
    for dtype, batch in (("uint8", images), ("float", images / 255)):
        calls[f"eager, {dtype}"] = BatchCall(partial(eager_signature, batch), len(batch))
        calls[f"compiled, {dtype}"] = BatchCall(partial(compiled_signature, batch), len(batch))
    durations = time_interleaved_calls(calls, device)
    for mode, seconds in durations.items():
        row: ResultRow = {"mode": mode, "ms": 1e3 * seconds, "images/s": 1 / seconds}
        if "baseline" in durations:
            row["speedup"] = durations["baseline"] / seconds
        yield row


def select_fastest_rows(measurements: pd.DataFrame, libraries: Iterable[str]) -> pd.DataFrame:
    """Return the fastest row among ``libraries`` for each configuration, indexed by the configuration."""
    candidates = measurements[measurements.library.isin(libraries)]
    return candidates.sort_values("ms").drop_duplicates(CONFIGURATION_COLUMNS).set_index(CONFIGURATION_COLUMNS)


def compare_with_peers(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each configuration with torchsig's time and memory, the fastest peer, and the ratios."""
    forward = measurements[measurements["pass"] == "forward"]
    backward = measurements[measurements["pass"] == "backward"]
    torchsig_forward = forward[forward.library == "torchsig"].set_index(CONFIGURATION_COLUMNS)[["ms", "MB"]]
    torchsig_backward = select_fastest_rows(backward, ["torchsig"])
    peer_forward = select_fastest_rows(forward, set(measurements.library) - {"torchsig"})
    skimage_forward = select_fastest_rows(forward, ["scikit-image", "SciPy"])
    ptlbp_backward = select_fastest_rows(backward, ["ptlbp"])
    return torchsig_forward.assign(
        peer=peer_forward.library,
        speedup=peer_forward.ms / torchsig_forward.ms,
        skimage_speedup=skimage_forward.ms / torchsig_forward.ms,
        backward_time_ratio=torchsig_backward.ms / torchsig_forward.ms,
        ptlbp_backward_speedup=ptlbp_backward.ms / torchsig_backward.ms,
        ptlbp_memory_ratio=torchsig_backward.MB / ptlbp_backward.MB,
    ).reset_index()


def select_large_batches(comparison: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with several images of at least 224×224 pixels."""
    return comparison[(comparison.batch > 1) & (comparison["size"] != "64")]


def format_range(ratios: pd.Series) -> str:
    if ratios.isna().all():
        return ""
    minimum, maximum = (f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" for ratio in (ratios.min(), ratios.max()))
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def summarize_layer(comparison: pd.DataFrame) -> pd.Series:
    """Return one layer's time and memory at its first size of at least 224, and the range of each ratio."""
    batch_rows = select_large_batches(comparison)
    single_image_rows = comparison[comparison.batch == 1]
    return pd.Series(
        {
            "ms per image": batch_rows.ms.iloc[0],
            "peak MB": batch_rows.MB.iloc[0],
            "fastest peer": ", ".join(batch_rows.peer.dropna().unique()),
            "speedup in a batch": format_range(batch_rows.speedup),
            "one image, over scikit-image or SciPy": format_range(single_image_rows.skimage_speedup),
            "with backward / forward": format_range(batch_rows.backward_time_ratio),
        }
    )


def plot_speedups(comparison: pd.DataFrame, path: Path) -> None:
    """Plot each layer's speedup over its fastest peer, with a marker for each size, dtype and thread count."""
    rows = select_large_batches(comparison).dropna(subset="speedup")
    layer_names = rows.groupby("layer").speedup.median().sort_values().index
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    tick_labels = []
    for position, layer_name in enumerate(layer_names):
        layer_rows = rows[rows.layer == layer_name]
        axes.plot(layer_rows.speedup, [position] * len(layer_rows), "o", color="#1f6fb2", alpha=0.35, markeredgewidth=0)
        tick_labels.append(f"{layer_name} vs {layer_rows.peer.mode()[0]}")
    axes.set_yticks(range(len(layer_names)), tick_labels)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="gray", linewidth=0.8, linestyle=":")
    axes.set(xscale="log", xlabel="Speedup over the fastest peer (dotted: 2×)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def record_rows(rows: Iterable[ResultRow], path: Path) -> pd.DataFrame:
    """Collect ``rows``, and rewrite the CSV file ``path`` after each so that an interruption loses none."""
    completed_rows = []
    for row in rows:
        completed_rows.append(row)
        pd.DataFrame(completed_rows).to_csv(path, index=False)
    return pd.DataFrame(completed_rows)


def format_cell(value) -> str:
    if pd.isna(value):
        return ""
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_section(title: str, rows: pd.DataFrame | Iterable[ResultRow]) -> None:
    table = pd.DataFrame(rows)
    print(f"\n## {title}\n")
    print_table(list(table.columns), table.map(format_cell).to_numpy().tolist())


def run_layer_benchmarks(arguments: argparse.Namespace, thread_counts: list[int]) -> None:
    rows = layers.measure_layers(arguments.layers, arguments.sizes, thread_counts, arguments.device)
    comparison = compare_with_peers(record_rows(rows, arguments.output / "layers.csv"))
    print_section("Layers", comparison.groupby("layer", sort=False).apply(summarize_layer).reset_index())
    if comparison.peer.notna().any():
        plot_speedups(comparison, arguments.output / "speed.png")
        ptlbp_columns = [*CONFIGURATION_COLUMNS[1:], "ptlbp_backward_speedup", "ptlbp_memory_ratio"]
        print_section("Soft LBP with backward", comparison.dropna(subset="ptlbp_backward_speedup")[ptlbp_columns])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=layers.IMAGE_SHAPES, default=list(layers.IMAGE_SHAPES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 in CUDA matrix products and convolutions")
    parser.add_argument("--keep-freed-memory", action="store_true", help="configure glibc's malloc as the commands do")
    parser.add_argument("--output", type=Path, default=Path("runs/speed"), help="the directory for CSV files and plots")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = arguments.device
    core_count = torch.get_num_threads()
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.backends.cuda.matmul.allow_tf32 = arguments.tf32
    torch.backends.cudnn.allow_tf32 = arguments.tf32
    if arguments.keep_freed_memory:
        raise_mmap_threshold()
    processor = torch.cuda.get_device_name() if "cuda" in device else torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {core_count} threads, {processor}")

    thread_counts = sorted({1, core_count}) if device == "cpu" else [core_count]
    if "default" in arguments.parts:
        rows = default_model.measure_latency(device, thread_counts)
        print_section("The default model", record_rows(rows, arguments.output / "default.csv"))
        if device == "cpu":
            print_section("Large inputs", default_model.measure_large_inputs())
    if "signature" in arguments.parts:
        torch.set_num_threads(1)
        print_section("HermiteSignature", record_rows(measure_signature(device), arguments.output / "signature.csv"))
    if "layers" in arguments.parts:
        run_layer_benchmarks(arguments, thread_counts)
    torch.set_num_threads(core_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if "files" in arguments.parts:
            rows = interfaces.measure_file_throughput(Path(temporary_directory), device)
            print_section("From files", record_rows(rows, arguments.output / "files.csv"))
        if "start-up" in arguments.parts:
            print_section("Startup", interfaces.measure_startup())
        if "scale" in arguments.parts:
            print_section("Scale", interfaces.measure_scaling(Path(temporary_directory)))


if __name__ == "__main__":
    main()
