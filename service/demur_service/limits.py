"""The documented limits of the HTTP API. For one image, see `demur_scoring.images.image`."""

MIB = 1024 * 1024

MAX_HEADER_BYTES = 64 * 1024
MAX_JSON_BYTES = 64 * 1024
MAX_TEXT_CHARACTERS = 256
FORM_OVERHEAD_BYTES = 64 * 1024

MAX_BATCH_IMAGES = 1024
MAX_FORM_FIELDS = 3 * MAX_BATCH_IMAGES
MAX_BATCH_BYTES = 256 * MIB
MAX_WAITING_BATCH_IMAGES = 4 * MAX_BATCH_IMAGES
MAX_BUFFERED_BYTES = 2 * MAX_BATCH_BYTES
# Parsed JSON, such as `[{},{},...]`, takes up to this many times its size.
JSON_EXPANSION = 32
# Summed over the large images that a worker is decoding. One key may use MAX_IMAGE_PIXELS.
MAX_DECODING_PIXELS = 35_000_000

# The weights may take 5 GiB; the rest is for the graph and the other files.
MAX_MODEL_BYTES = 5632 * MIB
MAX_UPLOAD_BYTES = 8192 * MIB
MAX_ARCHIVE_FILES = 500_000
MAX_ARCHIVE_BYTES = 2 * MAX_UPLOAD_BYTES
# Uncompressed TIFF tiles of mostly background compress about 20:1, and a zip bomb 1000:1.
MAX_ARCHIVE_EXPANSION = 100
MAX_WAITING_JOBS = 16
RESERVED_DISK_BYTES = 1024 * MIB

# Parsed JSON takes about 20 times its size, so large tensors must come as binary data.
MAX_TENSOR_JSON_BYTES = 16 * MIB
MAX_INFLATED_BYTES = 64 * MIB
