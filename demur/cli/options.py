"""Parameter types and options that several commands share."""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from demur_core.constants import DEFAULT_DELTA, MethodName
from demur_core.score import ConfidenceKindName

type CommandDecorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class CommaSeparated(click.ParamType[tuple[object, ...]]):
    """One argument with as many comma-separated values of `item_type` as `name` has."""

    def __init__(self, name: str, item_type: click.ParamType[Any]) -> None:
        self.name = name
        self._item_type = item_type

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[object, ...]:
        items = value.split(",")
        if len(items) != len(self.name.split(",")):
            self.fail(f"expected {self.name}", param, ctx)
        return tuple(self._item_type.convert(item.strip(), param, ctx) for item in items)


def _combine_options(*decorators: CommandDecorator) -> CommandDecorator:
    """Return one decorator that adds the options in the order given."""

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


LABELS = CommaSeparated("NEGATIVE,POSITIVE", click.STRING)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)
DEVICES = click.Choice(["auto", "cpu", "cuda"])

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
home = click.option(
    "--home",
    type=OUTPUT_DIRECTORY,
    help="The service's state, unless DEMUR_DATABASE_URL names PostgreSQL.  [default: ~/.demur]",
)

# Models and their inputs

_IMAGES_HELP = "A table of path,label, or a directory with one subdirectory per label."

model = click.option(
    "--model",
    "model_directory",
    type=EXISTING_DIRECTORY,
    help="A model directory.  [default: the bundled model]",
)
device = click.option(
    "--device",
    type=DEVICES,
    default="auto",
    show_default=True,
    help="auto selects a GPU if one is usable.",
)
images = click.option("--images", type=EXISTING_PATH, required=True, help=_IMAGES_HELP)
scores_or_images = _combine_options(
    click.option(
        "--scores",
        type=EXISTING_FILE,
        help="A table of y_true,y_pred,confidence or y_true,probability.",
    ),
    click.option("--images", type=EXISTING_PATH, help=_IMAGES_HELP),
    model,
    device,
)
output_directory = click.option(
    "--out",
    "output_directory",
    type=OUTPUT_DIRECTORY,
    required=True,
    help="The model directory to write.",
)


def _parse_architecture_arguments(
    _context: click.Context, _parameter: click.Parameter, items: tuple[str, ...]
) -> dict[str, object] | None:
    arguments: dict[str, object] = {}
    for item in items:
        name, separator, text = item.partition("=")
        if not separator:
            raise click.BadParameter(f"{item!r} is not NAME=VALUE")
        try:
            arguments[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except ValueError, SyntaxError:
            arguments[name] = text
    return arguments or None


architecture_arguments = click.option(
    "--architecture-argument",
    "architecture_arguments",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_architecture_arguments,
    help="For a timm model's constructor, such as img_size=224 or init_values=1e-5. Repeatable.",
)
pooling = click.option(
    "--pooling",
    type=click.Choice(["cls", "mean", "cls+mean"]),
    help="An encoder's embedding: its class token, the mean of its patch tokens, or both.  "
    "[default: its own]",
)
cut_after = click.option(
    "--cut-after", metavar="LAYER", help="Truncate the backbone after this layer, such as layer2."
)
spacing = click.option(
    "--spacing",
    "spacing_um_px",
    type=float,
    help="Micrometres per pixel at the network's input. Required for slides.",
)
bit_depth = click.option(
    "--bit-depth",
    type=int,
    help="The significant bits of 16-bit greyscale files that state none, such as 12.",
)
icc = click.option(
    "--icc",
    type=click.Choice(["ignore", "srgb"]),
    default="ignore",
    show_default=True,
    help="Use colours as stored, or convert them to sRGB with the file's ICC profile.",
)

# Calibration

target = click.option(
    "--target", multiple=True, help='A bound such as "fnr<=0.02". Several hold jointly.'
)
delta = click.option(
    "--delta",
    metavar="FRACTION",
    help=f"The maximum probability of a false bound.  [default: {DEFAULT_DELTA}]",
)
method = click.option("--method", type=click.Choice(get_args(MethodName)), help="[default: demur]")
kind = click.option(
    "--kind",
    type=click.Choice(get_args(ConfidenceKindName)),
    help="The kind of confidence, if the table does not state it.  [default: softmax]",
)
group_by = click.option(
    "--group-by",
    metavar="COLUMN",
    help="The column of patient ids, or `subdirectory` for images stored as LABEL/PATIENT/IMAGE.  "
    "[default: patient, if the table has it]",
)
unit = click.option(
    "--unit", type=click.Choice(["image"]), help="State that each image is an independent sample."
)
subgroup = click.option(
    "--subgroup",
    metavar="COLUMN",
    multiple=True,
    help="Certify the targets for each value of this column too.",
)
strictest_site = click.option(
    "--strictest-site",
    metavar="COLUMN",
    help="Certify for an unseen site, provisionally, from the m sites in this column. "
    "A bound is false there with a probability of at most 1/(m + 1) + delta.",
)
prevalence = click.option(
    "--prevalence",
    metavar="FRACTION[..FRACTION]",
    help="The fraction of positives at which targets must hold.  [default: that of the data]",
)
seed = click.option("--seed", type=int, default=0, help="Seed of random splits.  [default: 0]")

# Every field of CalibrationOptions except `kind`, which a model's configuration states, and
# `strictest_site`, which is invalid for a model that is fitted on the calibration sites.
calibration = _combine_options(
    target,
    click.option(
        "--policy",
        multiple=True,
        metavar="NAME:TARGET,...",
        help="An additional policy with its own thresholds.",
    ),
    click.option(
        "--best",
        metavar="METRIC",
        help='Find the best bound on this metric at --target "coverage>=...".',
    ),
    delta,
    method,
    group_by,
    unit,
    subgroup,
    prevalence,
    click.option("--population", help="A description of the population that was sampled."),
    click.option(
        "--demonstration", is_flag=True, help="Mark the certificate as not for clinical use."
    ),
    seed,
)

# Evaluation

certificate_argument = click.argument("certificate_path", metavar="CERTIFICATE", type=EXISTING_FILE)
evaluation_subgroups = click.option(
    "--subgroup",
    "subgroups",
    metavar="COLUMN",
    multiple=True,
    help="Also estimate the metrics for each value of this column, such as site.",
)
# The fields of GroupingOptions, which describe the test table.
grouping = _combine_options(
    group_by,
    unit,
    click.option(
        "--max-group-size",
        type=click.IntRange(min=1),
        help="The maximum number of images per patient. Required to test a per-image certificate "
        "on patients with unequal numbers of images.",
    ),
)
