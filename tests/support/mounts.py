"""Command prefixes that give one process its own view of a directory, in a mount namespace."""

import subprocess

import pytest


def _build_prefix(mount_command, directory):
    directory.mkdir(parents=True, exist_ok=True)
    script = f'{mount_command} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(directory)]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow mount namespaces")
    return prefix


def build_read_only_prefix(directory):
    """`directory` is read-only for the command, even if it runs as root."""
    return _build_prefix('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', directory)


def build_small_disk_prefix(directory, size_mib):
    """`directory` is an empty file system of `size_mib` for the command."""
    return _build_prefix(f'mount -t tmpfs -o size={size_mib}m tmpfs "$0"', directory)
