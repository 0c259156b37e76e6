"""Synthetic H&E images, and encoders for the supported file formats."""

import io

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

_HAEMATOXYLIN, _EOSIN = np.array([0.65, 0.7, 0.29]), np.array([0.07, 0.99, 0.11])


def make_stained_pixels(seed=0, height_px=48, width_px=64):
    """Nuclei and fibres by the Beer–Lambert law, with stain concentrations drawn from `seed`."""
    rng = np.random.default_rng(seed)

    def sample_field(scale_px):
        coarse = rng.normal(size=(height_px // scale_px + 2, width_px // scale_px + 2))
        image = Image.fromarray(coarse.astype(np.float32))
        return np.asarray(image.resize((width_px, height_px), Image.Resampling.BICUBIC))[..., None]

    nuclei = np.clip(sample_field(6) + 0.3 * sample_field(2), 0, 2) * rng.uniform(0.4, 1)
    fibres = np.clip(1 + 0.3 * sample_field(3) + 0.3 * sample_field(12), 0, None) * rng.uniform(
        0.4, 0.9
    )
    return (240 * np.exp(-nuclei * _HAEMATOXYLIN - fibres * _EOSIN)).astype(np.uint8)


def encode_with_pillow(image, file_format="PNG", **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, file_format, **options)
    return file.getvalue()


def encode_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def make_dicom_dataset(samples, photometric="RGB", bits_stored=None, **elements):
    """An uncompressed secondary capture; `elements` are set last, by keyword."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.PatientName = "Secret^Patient"
    dataset.set_pixel_data(samples, photometric, bits_stored or 8 * samples.itemsize)
    dataset.update(elements)
    return dataset


def set_compressed_frame(dataset, syntax, frame):
    """Replace the pixel data of `dataset` by one compressed frame, and return `dataset`."""
    dataset.PixelData = encapsulate([frame])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def compress_dataset(dataset, syntax):
    """Compress a single-frame dataset in place, as RLE, JPEG-LS or lossless JPEG 2000."""
    samples = pydicom.pixels.pixel_array(dataset, raw=True)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax == uid.JPEGLSLossless:
        set_compressed_frame(dataset, syntax, imagecodecs.jpegls_encode(samples))
    else:
        frame = imagecodecs.jpeg2k_encode(samples, codecformat="j2k", reversible=True, mct=False)
        set_compressed_frame(dataset, syntax, frame)
    return dataset


def encode_dicom(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def compute_mean_absolute_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()
