"""Damaged, over-limit and ordinary-but-untidy versions of the bundled checkpoints."""

import contextlib
import json
import os
import shutil
import struct
import zipfile

CHANGES = []
FILES = []


class DoesNotFit(Exception):
    """The case lacks what this change works on."""


def change(*codes, **fields):
    """Register a change. With codes it is damage and returns the file at fault; without, the target if that moved."""

    def register(function):
        CHANGES.append((function, {"damage": {"codes": list(codes), **fields}} if codes else fields))
        return function

    return register


def pick(root, pattern, at_least=1):
    found = sorted(root.glob(pattern), key=lambda p: (len(p.name), p.name)) if root.is_dir() else []
    if len(found) < at_least:
        raise DoesNotFit
    return found


def tag(root):
    return root / pick(root, "latest")[0].read_text().strip()


def ranks(root):
    return pick(tag(root), "*zero_pp_rank_*_mp_rank_00_optim_states.pt", 2)


def single(root):
    if root.is_dir():
        raise DoesNotFit
    return root


def plain_weights(root):
    if (root / "latest").exists():
        raise DoesNotFit
    return pick(root, "model.safetensors")[0]


def cut(path, share):
    os.truncate(path, int(path.stat().st_size * share))
    return path


def remove(path):
    path.unlink()
    return path


def flip(path, member):
    with path.open("r+b") as file:
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def flip_storages(path):
    for member in zipfile.ZipFile(path).infolist():
        if "/data/" in member.filename and member.file_size > 8:
            flip(path, member)
    return path


def rezip(path, method, prefix=None):
    members = [(m.filename.split("/", 1), zipfile.ZipFile(path).read(m)) for m in zipfile.ZipFile(path).infolist()]
    with zipfile.ZipFile(path, "w", method) as archive:
        for (folder, name), data in members:
            archive.writestr(f"{prefix or folder}/{name}", data)


def read_safetensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {k: (v["dtype"], v["shape"], data[start:][slice(*v["data_offsets"])]) for k, v in header.items()}


def write_safetensors(path, tensors):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def write_zeroed(path, model):
    write_safetensors(path, {name: (d, s, bytes(len(b))) for name, (d, s, b) in read_safetensors(model).items()})
    return path


def shard(root):
    """Split model.safetensors into two Hub shards and an index."""
    whole = plain_weights(root)
    tensors, where = list(read_safetensors(whole).items()), {}
    whole.unlink()
    for i in (0, 1):
        path = root / f"model-0000{i + 1}-of-00002.safetensors"
        write_safetensors(path, dict(tensors[i::2]))
        where |= dict.fromkeys(dict(tensors[i::2]), path.name)
    index = root / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": sum(len(t[2]) for _, t in tensors)}, "weight_map": where}))
    return index, path


# Damage.


@change("missing-file")
def last_rank_missing(root):
    return remove(ranks(root)[-1])


@change("missing-file")
def first_rank_missing(root):
    return remove(ranks(root)[0])


@change("missing-file")
def model_states_missing(root):
    ranks(root)
    for path in pick(tag(root), "*model_states.pt"):
        path.unlink()


@change("missing-file")
def expert_missing(root):
    return remove(pick(tag(root), "*expert_*_model_states.pt")[-1])


@change("missing-file")
def pipeline_layer_missing(root):
    """The largest layer: no other file records one that is tied or has only buffers, and indices may skip."""
    return remove(max(pick(tag(root), "layer_*-model*states.pt"), key=os.path.getsize))


@change("truncated")
def rank_cut_short(root):
    return cut(ranks(root)[1], 0.3)


@change("truncated", "not-a-checkpoint")
def rank_empty(root):
    return cut(ranks(root)[1], 0)


@change("mixed-shards")
def rank_duplicated(root):
    shutil.copy(*ranks(root)[:2])
    return ranks(root)[1]


@change("mixed-shards")
def rank_from_earlier_step(root):
    earlier = next(t for t in pick(root, "global_step*", 2) if t != tag(root))
    victim = ranks(root)[-1]
    shutil.copy(earlier / victim.name, victim)
    return victim


@change("checksum-mismatch", deep=True)
def rank_bit_flipped(root):
    return flip_storages(ranks(root)[1])


@change("missing-file")
def latest_points_nowhere(root):
    ranks(root)
    (root / "latest").write_text("global_step999")
    return root / "global_step999"


@change("missing-file", "unfinished-save")
def latest_missing(root):
    ranks(root)
    return remove(root / "latest")


@change("truncated")
def file_cut_short(root):
    return cut(single(root), 0.5)


@change("truncated", "corrupt")
def zip_directory_lost(root):
    os.truncate(single(root), zipfile.ZipFile(root).start_dir)
    return root


@change("truncated", "corrupt")
def download_left_zeros(root):
    size = single(root).stat().st_size
    os.truncate(cut(root, 0.4), size)
    return root


@change("checksum-mismatch", deep=True)
def file_bit_flipped(root):
    return flip_storages(single(root))


@change("not-a-checkpoint")
def lfs_pointer(root):
    path = plain_weights(root)
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4' * 64}\nsize 24624\n")
    return path


@change("not-a-checkpoint")
def html_page(root):
    single(root).write_text("<!DOCTYPE html>\n<html><body>Sign in to download this file</body></html>\n")
    return root


@change("truncated")
def safetensors_cut_short(root):
    return cut(plain_weights(root), 0.8)


@change("hollow-weights")
def hollow_weights(root):
    path = plain_weights(root)
    write_safetensors(path, {name: (t[0], [0], b"") for name, t in read_safetensors(path).items()})
    return path


@change("hollow-weights", weights_survive=True)
def no_tensors_saved_beside_ranks(root):
    ranks(root)
    path = pick(root, "*model.safetensors")[0]
    write_safetensors(path, {})
    return path


@change("missing-file", "bad-index")
def hub_shard_missing(root):
    return remove(shard(root)[1])


@change("mixed-shards", "bad-index")
def hub_shard_left_from_earlier_save(root):
    return write_zeroed(root / "model-00003-of-00003.safetensors", shard(root)[1])


@change("bad-index")
def index_lists_a_lost_tensor(root):
    last = shard(root)[1]
    write_safetensors(last, dict(list(read_safetensors(last).items())[1:]))


@change("bad-index", "corrupt")
def index_leads_outside(root):
    index, last = shard(root)
    write_zeroed(root.parent / last.name, last)
    index.write_text(index.read_text().replace(last.name, f"../{last.name}"))
    return index


@change("bad-trainer-state", "truncated", weights_survive=True)
def trainer_state_cut_short(root):
    return cut(pick(root, "trainer_state.json")[0], 0.5)


@change("missing-file")
def dcp_file_missing(root):
    return remove(pick(root, "*.distcp", 2)[-1])


@change("missing-file", "unfinished-save")
def dcp_metadata_missing(root):
    return remove(pick(root, ".metadata")[0])


@change("truncated")
def dcp_file_cut_short(root):
    return cut(pick(root, "*.distcp", 2)[0], 0.1)


# Ordinary: the result must be the same as for the clean case.


@change()
def rezipped_with_deflate(root):
    for path in ranks(root) if root.is_dir() else [root]:
        rezip(path, zipfile.ZIP_DEFLATED)


@change()
def ranks_saved_through_a_buffer(root):
    """torch.save to a file object gives every rank the same inner name."""
    for path in ranks(root):
        rezip(path, zipfile.ZIP_STORED, prefix="archive")


@change()
def latest_typed_on_windows(root):
    (root / "latest").write_bytes(tag(root).name.encode() + b"\r\n")


@change(tolerated=["bad-trainer-state"])
def trainer_state_saved_by_notepad(root):
    """Trainer cannot resume past the byte order mark, so saying so is no false alarm."""
    path = pick(root, "trainer_state.json")[0]
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


@change()
def copied_by_a_mac(root):
    for path in pick(root, "**/*"):
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07\x00\x02\x00\x00" + bytes(74))
    (root / ".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1" + bytes(100))


@change()
def backup_beside_a_rank(root):
    shutil.copy(ranks(root)[0], f"{ranks(root)[0]}.bak")


@change()
def hub_shards(root):
    shard(root)


@change()
def hub_cache_symlinks(root):
    pick(root, "*")
    with contextlib.suppress(DoesNotFit):
        shard(root)
    cache = root.parent / "models--someone--tiny"
    snapshot = cache / "snapshots" / ("5" * 40)
    os.renames(root, snapshot)
    (cache / "blobs").mkdir()
    for i, path in enumerate([p for p in snapshot.rglob("*") if p.is_file()]):
        path.symlink_to(os.path.relpath(path.rename(cache / "blobs" / f"{i:040x}"), path.parent))
    return snapshot


# Single files, made from nothing, that are past a limit or make false claims about their size.


def made(*codes, suffix=".pt"):
    """Register a file that must get one of these codes. With none, it is sound and must be found to hold no weights."""

    def register(function):
        FILES.append((function, list(codes), suffix))
        return function

    return register


def torch_zip(path, pickle, storage=bytes(16)):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + pickle + b".")
        archive.writestr("archive/data/0", storage)
        archive.writestr("archive/version", "3\n")


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def number(value):
    return b"\x8a\x08" + struct.pack("<q", value)


def one_tensor(size, stride):
    """{"w": a 1-D view of a four-float storage}"""
    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text("0") + text("cpu") + b"K\x04tQ"
    view = b"K\x00" + number(size) + b"\x85" + number(stride) + b"\x85\x89ccollections\nOrderedDict\n)R"
    return b"}" + text("w") + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"tRs"


@made("over-limit")
def nested_a_million_deep(path):
    torch_zip(path, b"]" * 1_000_000 + b"a" * 999_999)


@made("over-limit")
def endless_opcodes(path):
    torch_zip(path, b"N" + b"N0" * 100_000_000)


@made("over-limit", "corrupt", "truncated")
def string_claims_an_exabyte(path):
    torch_zip(path, b"\x8d" + struct.pack("<Q", 1 << 60) + b"abc")


@made()
def shared_lists_expand_to_billions(path):
    doubling = b"".join(b"]q" + bytes([i + 1]) + (b"h" + bytes([i]) + b"a") * 2 for i in range(60))
    torch_zip(path, b"(]q\x00" + doubling + b"t")


@made()
def memo_index_of_two_billion(path):
    torch_zip(path, b"}r" + struct.pack("<I", 2**31 - 1))


@made("over-limit")
def one_float_viewed_as_a_terabyte(path):
    torch_zip(path, one_tensor(size=1 << 38, stride=0))


@made("corrupt", "truncated")
def view_past_its_storage(path):
    torch_zip(path, one_tensor(size=1000, stride=1))


@made("over-limit", "corrupt", "truncated", "not-a-checkpoint", suffix=".safetensors")
def header_claims_an_exabyte(path):
    path.write_bytes(struct.pack("<Q", 1 << 60) + b'{"w":{}}')


@made("over-limit", "corrupt", suffix=".safetensors")
def header_nested_a_million_deep(path):
    header = b'{"w":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}"
    path.write_bytes(struct.pack("<Q", len(header)) + header)


@made("corrupt", suffix=".safetensors")
def shape_disagrees_with_bytes(path):
    write_safetensors(path, {"w": ("F32", [3, 3], bytes(16))})
