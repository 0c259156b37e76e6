"""The counts of abstentions by reason, each with its fix."""

from collections import Counter

from demur.cli.progress import print_status

HINT_BY_REASON = {
    "low_confidence": "The confidence is under the certified threshold. Refer these to a person.",
    "unreadable": "Damaged, too large or not an image. Export them again, or remove them; "
    "`demur predict FILE` gives the cause, and `demur slide` reads slides.",
    "blank": "Glass, black or one flat colour. Cut tiles from tissue; for 12-bit values in "
    "16-bit files, package the model with --bit-depth 12.",
    "greyscale": "No colour, and the model expects it. Send the colour originals, or import a "
    "one-channel model.",
    "noise": "The pixels look like noise. Check the export, and the byte order of raw pixels.",
    "blurred": "Out of focus, or enlarged. Scan them again, or export at the model's resolution.",
    "unfamiliar": "Unlike the images that the check was fitted on. For a new site or scanner, run "
    "`demur calibrate --images` on its images, which fits a new check.",
    "wrong_shape": "The aspect ratio is not the model's. Crop them, or package the model with the "
    "--size and --resize of its training.",
    "wrong_size": "Much larger or smaller than the model's input. Cut tiles of that size, use "
    "`demur slide`, or package the model with these images' side as --native-size.",
    "wrong_scale": "The stated pixel spacing is not the model's. Export at its magnification, or "
    "correct --spacing in `demur package`.",
    "wrong_depth": "Values exceed the model's bit depth. Export at that depth, or correct "
    "--bit-depth in `demur package`.",
    "not_finite": "The network's output is NaN or infinite. Check its weights, --mean and --std.",
    "guarantee_suspended": "Audited labels contradicted the guarantee. The service needs a new "
    "certificate.",
    "guarantee_drifted": "This key's recent images are unlike the calibration images. Check their "
    "source, or calibrate on images from it.",
}


def print_reason_counts(title: str, counts: Counter[str], total_count: int) -> None:
    """Print `N of TOTAL images TITLE:` and a line for each reason, unless there is none."""
    if not counts:
        return
    print_status(f"{counts.total():,} of {total_count:,} images {title}:")
    for reason, count in counts.most_common():
        hint = HINT_BY_REASON.get(reason)  # A later service may give other reasons.
        print_status(f"  {count:,} {reason}: {hint}" if hint else f"  {count:,} {reason}")


def print_rejection_counts(counts: Counter[str], total_count: int) -> None:
    """Print the `reason_counts` of a score table."""
    print_reason_counts("got no score, and count as abstentions", counts, total_count)


def print_resumed_count(resumed_count: int) -> None:
    """Print how many results came from a checkpoint, if any did."""
    if resumed_count:
        print_status(f"Resumed: {resumed_count:,} results are from the interrupted run.")
