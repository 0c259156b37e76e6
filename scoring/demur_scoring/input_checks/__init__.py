"""Input checks: image quality and out-of-distribution detection, before inference."""
