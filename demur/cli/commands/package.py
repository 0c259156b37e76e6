"""`demur package`: a trained network to a model directory."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from demur.cli import options


def _parse_channel_values(
    _context: click.Context, _parameter: click.Parameter, text: str | None
) -> tuple[float, ...] | None:
    values = text.split(",") if text else ()
    if text is not None and len(values) not in (1, 3):
        raise click.BadParameter(f"{text!r} is not R,G,B, or one value for grey")
    return tuple(click.FLOAT(value) for value in values) or None


@click.command()
@click.argument("source")
@click.option(
    "--architecture", help="Of a checkpoint: small-cnn, resnet18, torchvision/NAME or timm/NAME."
)
@options.architecture_arguments
@options.cut_after
@click.option(
    "--head",
    type=options.EXISTING_FILE,
    help="A linear layer's weights, to apply to the embedding of SOURCE, an encoder.",
)
@options.pooling
@click.option(
    "--labels",
    metavar="A,B,...",
    callback=lambda _context, _parameter, text: text and tuple(map(str.strip, text.split(","))),
    help="The network's outputs, in order. A single output is that of the second of two labels.",
)
@click.option(
    "--positive",
    multiple=True,
    metavar="LABEL",
    help="Pool the outputs into non-LABEL and LABEL, by summing probabilities. Repeatable.",
)
@click.option("--positive-name", help="The name of the pooled positive class.  [default: A+B]")
@click.option("--output-name", help="The output to use, if several fit --labels.")
@click.option(
    "--output-type",
    type=click.Choice(["logits", "probabilities", "multi-label-logits"]),
    help="What the network outputs.  [default: detected]",
)
@click.option(
    "--size", "size_px", metavar="SIDE|WIDTHxHEIGHT", help="The network's input, in pixels."
)
@click.option(
    "--resize",
    "resize_px",
    metavar="SIDE|WIDTHxHEIGHT",
    help="The shorter side, or the exact size, before a centre crop to --size.",
)
@click.option(
    "--keep-aspect-ratio",
    is_flag=True,
    default=None,
    help="Cover --resize WIDTHxHEIGHT without stretching, as timm does.",
)
@click.option(
    "--interpolation",
    type=click.Choice(["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]),
    help="Pillow's filter for resizing.  [default: bilinear]",
)
@click.option(
    "--crop-rounding",
    type=click.Choice(["nearest", "floor"]),
    help="Of the crop's offset: nearest in torchvision, floor in transformers.  [default: nearest]",
)
@click.option(
    "--mean",
    metavar="R,G,B|GREY",
    callback=_parse_channel_values,
    help="Normalisation, on the scale of --pixel-range.",
)
@click.option(
    "--std",
    metavar="R,G,B|GREY",
    callback=_parse_channel_values,
    help="Normalisation, on the scale of --pixel-range.",
)
@click.option(
    "--pixel-range",
    type=float,
    help="The value of white before normalisation, such as 255.  [default: 1]",
)
@click.option(
    "--channel-order",
    type=click.Choice(["rgb", "bgr"]),
    help="That of the network's input.  [default: rgb]",
)
@click.option(
    "--confidence",
    type=click.Choice(["softmax", "mc-dropout", "margin"]),
    default="softmax",
    show_default=True,
)
@click.option(
    "--native-size", "native_px", type=int, help="The training images' side before resizing."
)
@options.spacing
@options.icc
@click.option("--greyscale", is_flag=True, help="A three-channel network takes greyscale images.")
@options.bit_depth
@click.option(
    "--intensity",
    type=click.Choice(["bit-depth", "min-max"]),
    help="Scale greyscale by the file's range, or by each image's own.  [default: bit-depth]",
)
@click.option(
    "--training-images",
    type=options.EXISTING_PATH,
    help="Its training images, to fit the input checks and to detect leakage.",
)
@click.option(
    "--expected-scores",
    type=options.EXISTING_FILE,
    help="A table of path,probability from your own pipeline. A mismatch exits with 1.",
)
@options.output_directory
@options.as_json
def command(
    source: str,
    training_images: Path | None,
    expected_scores: Path | None,
    output_directory: Path,
    as_json: bool,
    **import_options: Any,
) -> None:
    """Create a model directory from an ONNX file, a checkpoint or a Hugging Face model.

    A Hugging Face model is a directory or hf:ORG/NAME, and supplies its own preprocessing and
    labels. All but an ONNX file need the extra `torch`.

    \b
    Examples:
      demur package hf:ORG/NAME --positive tumor --out model
      demur package net.onnx --labels non-tumor,tumor \\
        --mean 0.5,0.5,0.5 --std 0.5,0.5,0.5 --expected-scores mine.csv --out model
      demur package cnn.pth --architecture small-cnn --size 512 \\
        --labels non-tumor,tumor --mean 0.5,0.5,0.5 --std 0.5,0.5,0.5 --out model
    """
    from demur_scoring.export.options import ImportOptions
    from demur_service.pipelines.packaging import package_model

    result = package_model(
        source,
        ImportOptions.from_options(**import_options),
        output_directory,
        training_images,
        expected_scores,
    )
    model, comparison = result.model, result.comparison
    if as_json:
        summary = {"folder": str(output_directory), "model": model.fingerprint}
        extra = {"expected_scores": asdict(comparison)} if comparison else {}
        click.echo(json.dumps(summary | extra))
        return
    click.echo(f"Wrote model {model.fingerprint} to {output_directory}")
    click.echo(f"The positive label is {model.labels[1]!r}, and the negative {model.labels[0]!r}.")
    if comparison:
        click.echo(
            f"All {comparison.image_count:,} probabilities of {model.labels[1]!r} match the "
            f"expected scores; the largest difference is {comparison.max_difference:.1g}."
        )
