"""Makes and removes the folders that covey lends to tasks."""

import contextlib
import os


def make_folder(prefix: bytes, kind: str) -> bytes:
    folder = b"%s%s-%s" % (prefix, kind.encode(), os.urandom(4).hex().encode())
    os.mkdir(folder, 0o700)
    return folder


def remove_tree(folder: bytes) -> None:
    """Also removes what a task made read-only. Never follows a link."""
    with contextlib.suppress(OSError):
        return os.rmdir(folder)
    if not os.path.lexists(folder):
        return None
    if os.path.islink(folder) or not os.path.isdir(folder):
        return os.unlink(folder)
    import shutil

    try:
        return shutil.rmtree(folder)
    except (OSError, RecursionError):
        import subprocess

        # These two go deeper than Python can.
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*command, folder], stdin=subprocess.DEVNULL, capture_output=True, env={"PATH": os.defpath})
        return shutil.rmtree(folder) if os.path.lexists(folder) else None
