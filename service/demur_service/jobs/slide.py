"""The slide job: runs the slide pipeline on an upload and stores its output files."""

import hashlib
from pathlib import Path

from openslide import OpenSlide

from demur_calibration.decision import get_certified_model
from demur_calibration.monitoring.drift_test import Observation
from demur_core.errors import BadInput, UnsupportedImageError
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.scorer import Scorer
from demur_service.files.archives import extract_zip
from demur_service.jobs.runner import JobContext, run_job_process
from demur_service.jobs.specs import JobSpec, SlideTask
from demur_service.pipelines.slide import SlideResult, predict_slide
from demur_service.schemas.jobs import SLIDE_FILES, THUMBNAIL_FILE
from demur_service.storage.blob_store import BlobStore
from demur_service.storage.drift_states import StreamKey, StreamUpdater

_ZIP_SIGNATURE = b"PK\x03\x04"
_TIFF_SIGNATURES = (b"II", b"MM")


def run_slide_job(job: JobContext[SlideTask]) -> None:
    """Predict the uploaded slide, store SLIDE_FILES and mark `job` as finished.

    Raises BadInput if the upload is not one readable slide.
    """
    spec, task = job.spec, job.spec.task
    certificate = job.registry.get_certificate(task.certificate)
    model = job.registry.load_model(get_certified_model(certificate))
    slide_path = _locate_slide(spec.upload_path)
    scorer = Scorer(model, spec.settings.device, get_available_cpu_count())
    try:
        result = predict_slide(
            slide_path, scorer, certificate, task.policy, task.spacing_um_px, job.report_progress
        )
    except BadInput as error:
        message = str(error).replace("µm/px with --spacing", "µm/px as `spacing`")
        raise type(error)(message) from None
    result = _apply_drift_test(job, result)

    output_directory = spec.directory / "results"
    result.save(output_directory)
    result.tissue.thumbnail.save(output_directory / THUMBNAIL_FILE, quality=90)
    blob_store = BlobStore(job.database, spec.settings.result_hours)
    hashes = {}
    for name in SLIDE_FILES:
        with (output_directory / name).open("rb") as file:
            blob_store.put_file(spec.job_id, name, file)
            file.seek(0)
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    job.jobs.finish_slide(spec.job_id, result.summary, hashes, spec.actor)


def _apply_drift_test(job: JobContext[SlideTask], result: SlideResult) -> SlideResult:
    """Add the slide to its key's stream as one group, and abstain if that stream is drifted."""
    if not (reference := result.certificate.data.drift_reference):
        return result
    scores = result.sampled_scores
    # By content, so that a slide which is submitted again counts once.
    group = hashlib.sha256(repr([score.ood_distance for score in scores]).encode()).hexdigest()
    stream = StreamKey(job.spec.task.deployment, job.spec.actor, result.certificate.id)
    with job.database.transaction() as connection:
        streams = StreamUpdater(connection)
        update = streams.observe(stream, reference, [Observation(each, group) for each in scores])
        streams.store()
    return result.mark_drifted() if update.is_drifted else result


def _locate_slide(path: Path) -> Path:
    """The upload at `path`, or, for a zip, its only file or the directory of its DICOM series."""
    if _read_signature(path).startswith(_ZIP_SIGNATURE):
        members = _extract_anonymized(path)
        if len(members) != 1:
            if not any(OpenSlide.detect_format(member) == "dicom" for member in members):
                raise UnsupportedImageError("a zip must hold one slide's file, or one DICOM series")
            return members[0].parent
        [path] = members
    # A VMS or VMU file lists paths, which OpenSlide would open on the server's file system.
    is_tiff = _read_signature(path).startswith(_TIFF_SIGNATURES)
    if not is_tiff and OpenSlide.detect_format(path) == "hamamatsu":
        raise UnsupportedImageError("a VMS or VMU slide is several files: use `demur slide`")
    return path


def _extract_anonymized(zip_path: Path) -> list[Path]:
    """Extract to numbered files in one directory: an error may quote a patient's name otherwise."""
    with zip_path.open("rb") as file:
        tree = extract_zip(file, zip_path.with_name("tree"))
    zip_path.unlink()
    (series_directory := zip_path.with_name("series")).mkdir()
    members = sorted(filter(Path.is_file, tree.rglob("*")))
    return [member.rename(series_directory / str(index)) for index, member in enumerate(members)]


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE))


if __name__ == "__main__":
    run_job_process(JobSpec[SlideTask], run_slide_job)
