"""Contents that travel in chunks between two stores."""

import hashlib
import os

import pytest

from covey.files.blobs import blob_path
from covey.files.transfers import CHUNK_BYTES, FileTransfers
from covey.model.attempt import FileEntry
from covey.protocol.worker import FileChunk


def transfer(folder, faults):
    """Fetches a large, a small and an empty file, each asked for twice. The large one is damaged `faults` times.

    Returns the files, the error or lack of one for each digest in the order of their ends, and the receiver.
    """
    contents = [os.urandom(3 * CHUNK_BYTES + 1), b"small", b""]
    files = [FileEntry(b"", 0, len(data), hashlib.sha256(data).hexdigest()) for data in contents]
    for file, data in zip(files, contents, strict=True):
        (folder / file.digest).write_bytes(data)
    messages = []
    errors = {}
    receiver = FileTransfers(bytes(folder / "state"), messages.append, None, errors.__setitem__)
    sender = FileTransfers(b"", messages.append, lambda digest: bytes(folder / digest), None)
    assert len(receiver.fetch(files * 2)) == 3
    for message in messages:
        if not isinstance(message, FileChunk):
            sender.on_fetch(message)
            continue
        if len(message.data) == 1 and faults:
            faults -= 1
            message.data = bytes([message.data[0] ^ 1])
        receiver.on_chunk(message)
    return files, errors, receiver


@pytest.mark.parametrize("faults", [0, 2, 3])
def test_small_files_do_not_wait_for_a_large_one(tmp_path, faults):
    (large, small, empty), errors, _ = transfer(tmp_path, faults)
    assert [*errors] == [small.digest, empty.digest, large.digest]


@pytest.mark.parametrize(("faults", "arrives"), [(0, True), (2, True), (3, False)])
def test_a_damaged_transfer_is_tried_three_times(tmp_path, faults, arrives):
    (large, *_), errors, receiver = transfer(tmp_path, faults)
    assert bool(errors[large.digest]) != arrives
    assert os.path.exists(blob_path(bytes(tmp_path / "state"), large.digest)) == arrives
    assert not [name for name in os.listdir(tmp_path / "state/files") if "partial" in name]
    assert not receiver.due_here
