import io
import stat
import zipfile

import pytest

from demur_core.errors import DemurError
from demur_service.files.archives import extract_zip


def make_zip(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file


def make_symlink_member():
    member = zipfile.ZipInfo("link")
    member.external_attr = stat.S_IFLNK << 16
    return member


def test_single_root_directory_is_returned_and_os_metadata_ignored(tmp_path):
    members = [("tiles/a/1.png", "1"), ("tiles/b/2.png", "2"), ("__MACOSX/tiles/._1.png", "")]
    assert (extract_zip(make_zip(members), tmp_path) / "b/2.png").read_text() == "2"


@pytest.mark.parametrize(
    ("make_archive", "message"),
    [
        (lambda: make_zip([("../out", "")]), "leads outside"),
        (lambda: make_zip([("a\\..\\..\\out", "")]), "leads outside"),
        (lambda: make_zip([("/out", "")]), "leads outside"),
        (lambda: make_zip([(make_symlink_member(), "..")]), "symbolic link"),
        (lambda: make_zip([("a" * 300, "")]), "name over"),
        (lambda: make_zip([("zeros", bytes(70 * 2**20))]), "would expand"),
        (lambda: make_zip([("a", "")], zipfile.ZIP_BZIP2), "other than deflate"),
        (lambda: make_zip([]), "is empty"),
        (lambda: io.BytesIO(b"no zip"), "not a zip"),
    ],
)
def test_invalid_archive_is_rejected_before_extraction(tmp_path, make_archive, message):
    with pytest.raises(DemurError, match=message):
        extract_zip(make_archive(), tmp_path / "inner")
    assert not list(tmp_path.iterdir())


def test_member_larger_than_declared_size_is_rejected(tmp_path):
    content = make_zip([("a", bytes(1_000_000))]).getvalue()
    understated = content.replace((1_000_000).to_bytes(4, "little"), (10).to_bytes(4, "little"))
    with pytest.raises(DemurError, match="damaged"):
        extract_zip(io.BytesIO(understated), tmp_path)
    assert (tmp_path / "a").stat().st_size <= 10
