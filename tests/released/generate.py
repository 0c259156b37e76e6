"""Write the fixtures of a release: `python generate.py OUTPUT_DIRECTORY`.

Run it once, with that release's `demur` on PATH, and commit the output. It uses the command and
HTTP alone. `expected.json` holds what the release itself reads from the other files.
"""

import contextlib
import csv
import gzip
import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import pydicom
from PIL import Image

ADMIN_KEY = "the-admin-key-of-the-released-home"
LABELS = ("non-tumor", "tumor")
STOW_CONTENT_TYPE = 'multipart/related; type="application/dicom"; boundary=boundary'
STUDY_UID = "2.25.11"
CALIBRATION_OPTIONS = {
    "by-image": ["--unit", "image", "--policy", "screen:fnr<=0.2", "--target", "risk<=0.1"],
    "by-patient": ["--group-by", "patient", "--target", "fnr<=0.3", "--subgroup", "site"],
    "prevalence": ["--unit", "image", "--target", "ppv>=0.6", "--prevalence", "20%..40%"],
    "best": ["--unit", "image", "--target", "coverage>=0.5", "--best", "risk", "--seed", "3"],
}


def run_command(*arguments):
    command = ["demur", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_pixels(blueness, seed):
    cells = np.random.default_rng(seed).normal(0, 22, (17, 17)).astype(np.float32)
    texture = np.asarray(Image.fromarray(cells).resize((32, 32), Image.Resampling.BICUBIC))
    colour = np.array([160 - 40 * blueness, 110, 160 + 40 * blueness])
    return np.clip(colour + texture[..., None], 0, 255).astype(np.uint8)


def make_png(blueness, seed):
    file = io.BytesIO()
    Image.fromarray(make_pixels(blueness, seed)).save(file, "PNG")
    return file.getvalue()


def make_stow_body():
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(make_pixels(1, 9000), "RGB", 8)
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = STUDY_UID, "2.25.12"
    dataset.PatientID = "P-1"
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    head = b"--boundary\r\nContent-Type: application/dicom\r\n\r\n"
    return head + file.getvalue() + b"\r\n--boundary--"


def write_manifest(path, seeds):
    """Patients of two images each, in two sites. One label in 25 is wrong."""
    rows = [("path", "label", "patient", "site")]
    for seed in seeds:
        is_positive = seed // 2 % 2 == 0
        blueness = (0.1 + seed % 11 / 12) * (1 if is_positive else -1)
        path.with_name(f"{seed}.png").write_bytes(make_png(blueness, seed))
        label = LABELS[is_positive != (seed % 25 == 0)]
        rows.append((f"{seed}.png", label, f"P{seed // 2}", "AB"[seed // 4 % 2]))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_models(output, work):
    """One model for each set of weight names, and one in int8."""
    write_manifest(work / "training.csv", range(300))
    for kind in ("softmax", "mc-dropout", "score"):
        options = ["--labels", ",".join(LABELS), "--learning-rate", "0.001", "--spacing", "0.5"]
        options += ["--images", work / "training.csv", "--confidence", kind]
        run_command("train", *options, "--out", work / kind)
    options = ["--images", work / "calibration.csv", "--target", "risk<=0.3"]
    run_command("quantize", "--model", work / "softmax", *options, "--out", work / "int8")
    ignored = shutil.ignore_patterns("parts", "*.csv", "certificate.json")
    scores = {}
    for name in ("softmax", "mc-dropout", "score", "int8"):
        shutil.copytree(work / name, output / "models" / name, ignore=ignored)
        options = ["--images", output / "images" / "labels.csv", "--out", work / "probe.csv"]
        run_command("score", "--model", output / "models" / name, *options)
        rows = list(csv.DictReader((work / "probe.csv").read_text().splitlines()))
        (work / "probe.csv").unlink()
        keys = ("model", "image_hash", "y_pred", "confidence", "reason")
        scores[name] = [{key: row[key] for key in keys} for row in rows]
    return scores


def write_certificates(output, work):
    model, scores = output / "models" / "softmax", output / "scores.csv"
    run_command("score", "--model", model, "--images", work / "calibration.csv", "--out", scores)
    (output / "certificates").mkdir()
    os.environ["DEMUR_HOME"] = str(work / "command-home")
    for name, options in CALIBRATION_OPTIONS.items():
        path = output / "certificates" / f"{name}.json"
        run_command("calibrate", "--scores", scores, "--model", model, *options, "--out", path)
    shutil.copy(work / "command-home" / "attempts.jsonl", output)


@contextlib.contextmanager
def run_server(home, *options):
    environment = os.environ | {"DEMUR_ADMIN_KEY": ADMIN_KEY}
    command = ["demur", "serve", "--home", home, "--port", "0", "--workers", "1", *options]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            while not (match := re.search(r"listening on (\S+)", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            hooks = {"response": [lambda response: response.read() and response.raise_for_status()]}
            options = {"headers": headers, "event_hooks": hooks, "trust_env": False, "timeout": 120}
            with httpx.Client(base_url=match[1], **options) as http:
                yield http
        finally:
            process.terminate()
            process.wait()


def post_labelled_image(http, blueness, seed, label, **parameters):
    decision = http.post("/v1/predict", content=make_png(blueness, seed), params=parameters).json()
    if label:
        http.post("/v1/feedback", json={"id": decision["id"], "label": label})
    return decision


def populate_home(http, output):
    """Keys, decisions, labels, a job, a report, a monitor with evidence and a suspended policy."""
    keys = {
        name: http.post("/v1/admin/keys", json={"name": name, "role": role}).json()
        for name, role in {"scanner": "client", "pathology": "reviewer", "old": "client"}.items()
    }
    http.delete(f"/v1/admin/keys/{keys['old']['id']}")
    settings = {"audit_rate": 1, "keep_images_s": 86400, "group_window_s": 0.001}
    http.patch("/v1/admin/watch/settings", json=settings)
    decisions = []
    for seed in range(5000, 5020):
        label = LABELS[seed % 2 == 0 and seed % 8 != 0]
        decisions.append(post_labelled_image(http, 0.8 - 1.6 * (seed % 2), seed, label))
    for seed in range(5100, 5130):
        decisions.append(post_labelled_image(http, -0.8, seed, "tumor", policy="screen"))
    decisions.append(post_labelled_image(http, 0.8, 5200, None, group="G", reference="case 7"))
    probe = (output / "images" / "7000.png").read_bytes()
    idempotent = http.post("/v1/predict", content=probe, headers={"Idempotency-Key": "once"}).json()
    (output / "stow.bin").write_bytes(make_stow_body())
    headers = {"Content-Type": STOW_CONTENT_TYPE}
    stow = http.post(
        "/dicomweb/studies", content=(output / "stow.bin").read_bytes(), headers=headers
    )
    form = {"unit": "image", "target": "fpr<=0.2"}
    files = {"scores": (output / "scores.csv").read_bytes()}
    job_id = http.post("/v1/admin/calibrations", data=form, files=files).json()["id"]
    while http.get(f"/v1/admin/calibrations/{job_id}").json()["status"] != "succeeded":
        time.sleep(0.5)
    http.patch("/v1/admin/watch/settings", json={"audit_rate": 0.5})
    while http.get("/v1/admin/guarantees").json()["guarantees"][1]["status"] != "suspended":
        time.sleep(0.5)
    time.sleep(3)
    paths = ["keys", "models", "certificates", "activations", "calibrations", "guarantees"]
    return {
        "keys": {name: key["key"] for name, key in keys.items()},
        "decisions": decisions,
        "idempotent_decision": idempotent,
        "stow_response": stow.json(),
        "reviews": http.get("/v1/reviews").json(),
        "admin": {
            path: http.get(f"/v1/admin/{path}").json() for path in [*paths, "watch/settings"]
        },
    }


def record_hashed_choices(http, output):
    """What depends on a hashed string: the images and groups sampled for audit, and the pilot."""
    for path in sorted((output / "images").glob("*.png")):
        for name, group in ((path.stem, {}), (f"group {path.stem}", {"group": path.stem})):
            http.post("/v1/predict", content=path.read_bytes(), params={"reference": name, **group})
    cases = http.get("/v1/reviews", params={"drawn_only": True}).json()["cases"]
    form = {"group_by": "patient", "target": "risk<=0.3"}
    files = {"scores": (output / "scores.csv").read_bytes()}
    table = http.post("/v1/admin/explorations", data=form, files=files).json()["other_table"]
    return {
        "sampled_references": [case["reference"] for case in cases],
        "patients_outside_pilot": sorted(
            {r["patient"] for r in csv.DictReader(table.splitlines())}
        ),
    }


def write_compressed(source, target):
    target.write_bytes(gzip.compress(source.read_bytes(), mtime=0))


def main(output):
    (output / "images").mkdir(parents=True)
    write_manifest(output / "images" / "labels.csv", range(7000, 7010))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work = Path(temporary_directory)
        os.environ["DEMUR_HOME"] = str(work / "training-home")
        write_manifest(work / "calibration.csv", range(1000, 1600))
        expected = {"scores": write_models(output, work)}
        write_certificates(output, work)
        home, certificate = work / "home", output / "certificates" / "by-image.json"
        options = ["--model", output / "models" / "softmax", "--certificate", certificate]
        with run_server(home, *options) as http:
            expected |= populate_home(http, output)
        run_command("backup", "create", work / "backup", "--home", home)
        expected["audit_head"] = run_command("audit", "verify", "--home", home).strip()
        with contextlib.closing(sqlite3.connect(home / "demur.db")) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        write_compressed(home / "demur.db", output / "demur.db.gz")
        write_compressed(work / "backup", output / "backup.gz")
        print("The home holds:", *sorted(path.name for path in home.iterdir()))
        with run_server(home) as http:
            expected |= record_hashed_choices(http, output)
    expected["calibration_options"] = CALIBRATION_OPTIONS
    (output / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
