"""Looks into one file by its content: for a pickle, and for members that may be pickles."""

from collections import defaultdict
from collections.abc import Mapping

from ckpt_doctor.analyzer.coverage.ledger import EXCLUDED, NO_PICKLE, PLAIN_ARRAY, Coverage
from ckpt_doctor.analyzer.safety.risk.dangerous import danger_of
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, error
from ckpt_doctor.core.io.compression import Codec
from ckpt_doctor.core.io.members import Inflated, Window, release_inflated
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.limits import Budget, applying
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.exclusions import Exclusions
from ckpt_doctor.loaders.formats import signatures
from ckpt_doctor.loaders.formats.containers.archives import Member, container_of, open_archive
from ckpt_doctor.loaders.formats.containers.arrays import end_of_plain_array, load_npy
from ckpt_doctor.loaders.formats.containers.stable_baselines import may_be_settings, pickles_in, starts_like_settings
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.loaders.formats.signatures import HEAD_SIZE, Nature, Signature, signature_of
from ckpt_doctor.pickles.nodes import Global, Pickle
from ckpt_doctor.pickles.skimming import Likeness, is_surely_no_pickle, skim

_OR_EXCLUDE = "or pass over it with --exclude"
_LARGEST_DOWNLOAD = 100_000_000
_MOST_REMOTE_MEMBERS = 2_000
_LONGEST_PATH_FILE = 1 << 20


def why_harmless(name: str, head: bytes) -> str | None:
    """The reason, if a look at the first bytes settles that a file is harmless, as for nearly all of a dataset's."""
    if head and (name.endswith(names.OPENED_BY_NAME) or may_be_settings(name, head)):
        return None
    if not signatures.has_any_magic(head) and is_surely_no_pickle(head, is_whole=len(head) < HEAD_SIZE):
        return NO_PICKLE
    return None


class Inspector:
    """Writes what it finds to `coverage`. For a harmless file it returns the reason, which the caller counts."""

    def __init__(
        self, coverage: Coverage, files: FileCache, excluded: Exclusions, top: str, examined: Mapping[str, File]
    ) -> None:
        self.examined = examined
        self._coverage, self._files, self._excluded, self._top = coverage, files, excluded, top

    def inspect_examined(self, path: str) -> None:
        """Look at what an examined file holds that is no part of its checkpoint."""
        file = self.examined.get(path)
        if file is None or any(each.is_about_access for each in file.errors):
            return
        source = file.source
        try:
            if _may_hold_more(file):
                self._open(source, source.peek(0, HEAD_SIZE), file)
                self._take_rest(source, file.end)
            elif _went_by_its_name(file) and (content := self._load(source, source.peek(0, HEAD_SIZE))):
                self._coverage.add_part(content)
        except CheckpointError as failure:
            self.could_not_read(path, failure.finding)

    def inspect(self, source: Source, head: bytes, *, is_aside: bool, is_bulk: bool) -> str | None:
        """`is_aside` is for a backup or a file in a dot folder, and `is_bulk` for one of very many like it."""
        try:
            if not (is_aside or is_bulk) and self._is_failed_download(source, head):
                return None
            return self._inspect(source, head, is_aside=is_aside)
        except CheckpointError as failure:
            return self.could_not_read(source.path, failure.finding)

    def could_not_read(self, path: str, why: Finding) -> str | None:
        if why.code == Code.MISSING_FILE:
            return why.message
        if why.code == Code.OVER_LIMIT:
            self._coverage.refuse(why)
        else:
            self._coverage.not_examined(path, why.message, why.help.without_offer())
        return None

    def _is_failed_download(self, source: Source, head: bytes) -> bool:
        """Report a web page or zeros under a name that weights have."""
        signature = signature_of(head)
        if signature not in (signatures.WEB_PAGE, signatures.ZEROS) or not names.WEIGHTS_FILE.fullmatch(source.name):
            return False
        if signature is signatures.ZEROS:
            # Raw numbers may well start with zeros.
            samples = (source.peek(source.size * eighth // 8, 1 << 12) for eighth in range(8))
            if source.size < HEAD_SIZE or any(map(any, samples)):
                return False
        elif not signatures.HTML.match(head):
            return False
        finding = error(Code.NOT_A_CHECKPOINT, source.path, signature.title, signature.help)
        self._coverage.add(File(source, FileFormat.UNKNOWN, [finding]), is_aside=False)
        return True

    def _inspect(self, source: Source, head: bytes, *, is_aside: bool, is_part: bool = False) -> str | None:
        """`is_part` is for a member of a torch file."""
        if (end := end_of_plain_array(head)) is not None:
            # To find what follows an array, a stream would have to be inflated whole.
            is_stream = isinstance(source, Inflated) and source.recorded_size is None
            return None if not is_stream and self._take_rest(source, end) else PLAIN_ARRAY
        is_settings = may_be_settings if source.enclosure else starts_like_settings
        if is_settings(source.name, head) and (pickles := pickles_in(source)):
            self._take_agent(source, pickles)
            return None
        file = self._load(source, head)
        if file is not None and is_part:
            self._coverage.add_part(file)
        elif file is not None:
            self._coverage.add(file, is_aside=is_aside or not signatures.starts_like_a_checkpoint(head))
        if file is not None:
            self._take_rest(source, file.end)
        if container_of(source.name, head) and (file is None or _may_hold_more(file)):
            return self._open(source, head, file)
        return self._name(source, head) if file is None else None

    def _take_rest(self, source: Source, end: int | None) -> bool:
        """Judge what was written from `end` on, as by a second `numpy.save` to one handle. True if it has a pickle."""
        if end is None or end >= source.size:
            return False
        budget = source.enclosure.budget if source.enclosure else Budget.of(source.path, source.size)
        has_pickle = False
        while end is not None and end < source.size:
            budget.count_members(1)
            rest = Window(f"{source.path}/@{end}", source, end, source.size - end, source.enclosure)
            head = rest.peek(0, HEAD_SIZE)
            length = end_of_plain_array(head)
            if length is None and (file := self._load(rest, head)):
                self._coverage.add(file, is_aside=True)
                has_pickle, length = True, file.end
            end = end + length if length else None
        return has_pickle

    def _load(self, source: Source, head: bytes) -> File | None:
        """The file, if it is a checkpoint or a pickle."""
        signature = signature_of(head)
        if signature is signatures.NPY:
            file: File | None = self._files.load_afresh(source, lambda _: load_npy(source, head))
            likeness = Likeness.SURE
        else:
            likeness = skim(source.peek, head)
            is_wanted = likeness or signatures.starts_like_a_checkpoint(head)
            file = self._files.load_afresh(source) if is_wanted else None
        if file is None:
            return None
        for finding in file.errors:
            if finding.is_about_access:
                if any(pickle.globals for pickle in file.pickles):
                    self._coverage.add(file, is_aside=True)  # What it did up to there is still judged.
                raise CheckpointError(finding)
        if file.format == FileFormat.UNKNOWN or file.format.has_own_reader:
            return None
        has_magic = signature is signatures.NPY or signatures.starts_like_a_checkpoint(head)
        if file.format == FileFormat.PICKLE and not _is_a_pickle(file, has_magic, likeness):
            return None
        if any(pickle.may_go_on for pickle in file.pickles):
            message = "the pickle is malformed, so what it does from there on cannot be examined"
            file.findings.append(error(Code.UNDETERMINED, file.path, message, "do not unpickle it unless you made it"))
        return file

    def _open(self, source: Source, head: bytes, file: File | None) -> str | None:
        """Inspect the members of a container, but for those that make up the checkpoint `file`."""
        kind = container_of(source.name, head)
        if kind is None:
            return None
        if not source.is_remote or source.enclosure or source.size <= _LARGEST_DOWNLOAD or self._coverage.is_strict:
            return self._take_archive(source, kind, file)
        try:
            if kind.codec is None:
                with applying({"members": _MOST_REMOTE_MEMBERS, "inflated-bytes": _LARGEST_DOWNLOAD}):
                    return self._take_archive(source, kind, file)
        except CheckpointError as failure:
            if failure.finding.code != Code.OVER_LIMIT:
                raise
        reason = f"{kind.title} of which much would have to be downloaded"
        self._coverage.not_examined(source.path, reason, f"add --strict to have it read, {_OR_EXCLUDE}")
        return None

    def _take_archive(self, source: Source, kind: Signature, file: File | None) -> str | None:
        try:
            archive = open_archive(source, kind)
            if archive.is_one_stream:
                return self._take_stream(source, archive.members[0], kind)
            members = [each for each in archive.members if file is None or not _is_part_of(file, each)]
            self._take_members(source, members, is_part=file is not None and bool(file.pickles))
        finally:
            if source.enclosure is None:
                release_inflated()
        if archive.faults and not (file is not None and file.path in self.examined and file.errors):
            first = archive.faults[0]
            self._coverage.not_examined(first.path, first.message, f"{first.help.words}, {_OR_EXCLUDE}")
        elif file is None and not members:
            return "an archive with no file in it"
        return None

    def _take_stream(self, source: Source, member: Member, kind: Signature) -> str | None:
        stream = member.source
        assert isinstance(stream, Inflated)
        head = stream.peek(0, HEAD_SIZE)
        is_harmless = bool(why_harmless(member.name, head) or end_of_plain_array(head))
        if is_harmless and stream.damage and kind.codec in (Codec.ZLIB, Codec.LZMA):
            return NO_PICKLE  # Their magic numbers are so short that other data has them by chance.
        if signature_of(head) is signatures.ZEROS:
            stream.require_intact()  # A tar may start with any number of empty blocks.
        self._take_members(source, [member], is_part=False)
        if stream.damage and (not is_harmless or len(head) < HEAD_SIZE):
            self.could_not_read(source.path, stream.damage.finding)
        return None

    def _take_members(self, archive: Source, members: list[Member], *, is_part: bool) -> None:
        harmless: dict[str, list[str]] = defaultdict(list)
        try:
            for member in members:
                if reason := self._take_member(member.source, is_part):
                    harmless[reason].append(member.name)
        finally:
            self._coverage.count(archive.path, harmless)

    def _take_member(self, source: Source, is_part: bool) -> str | None:
        if self._excluded.has_member(source.path, self._top):
            self._coverage.pass_over(source.path, EXCLUDED)
            return None
        try:
            head = source.peek(0, HEAD_SIZE)
            if isinstance(source, Inflated) and source.recorded_size and source.damage:
                self.could_not_read(source.path, source.damage.finding)
            return why_harmless(source.name, head) or self._inspect(source, head, is_aside=True, is_part=is_part)
        except CheckpointError as failure:
            if failure.finding.is_about_access:
                raise  # The limits are the whole archive's.
            return self.could_not_read(source.path, failure.finding)

    def _take_agent(self, settings: Source, pickles: list[Source]) -> None:
        """Judge the pickles of a stable-baselines3 agent. A schedule may be a function, whose code we cannot judge."""
        functions = []
        for source in pickles:
            if (file := self._load(source, source.peek(0, HEAD_SIZE))) is None:
                continue
            used = {name for pickle in file.pickles for name in pickle.globals.values()}
            others = [name for name in used if not _is_cloudpickles(name)]
            if len(others) < len(used) and not any(map(danger_of, others)):
                functions.append(source.name)
            else:
                self._coverage.add(file, is_aside=True)
        if functions:
            reason = f"Python code that cloudpickle saved, in {listed(functions)}"
            self._coverage.not_examined(settings.path, reason, "replace those with custom_objects when you load it")

    def _name(self, source: Source, head: bytes) -> str | None:
        """What a file is that holds no pickle which we can read."""
        signature = signature_of(head)
        if _may_import(source, head):
            reason = "a Python path file with an import line, which Python runs at every start"
            self._coverage.not_examined(source.path, reason, f"read that line, {_OR_EXCLUDE}")
        elif signatures.is_path_file(source.name, head):
            return "a Python path file"
        elif signature is None:
            return NO_PICKLE
        elif signature.nature is Nature.SEALED:
            self._coverage.not_examined(source.path, signature.title, f"{signature.help}, {_OR_EXCLUDE}")
        elif signature is signatures.LFS_POINTER and names.MAY_BE_PICKLED.fullmatch(source.name):
            self._coverage.not_examined(source.path, signature.title, signature.help)
        elif signature is signatures.ELF and ".pt2/" in source.path:
            reason = "compiled code, which torch runs when it loads the archive"
            self._coverage.not_examined(source.path, reason, f"load it only if you built it, {_OR_EXCLUDE}")
        elif signature is signatures.NPY:
            return PLAIN_ARRAY
        elif signature.nature is Nature.FOREIGN or signature is signatures.LFS_POINTER:
            self._coverage.unread.append(f"{source.path} ({signature.title.partition(',')[0]})")
            return signature.title
        else:
            return NO_PICKLE
        return None


def _is_a_pickle(file: File, has_magic: bool, likeness: Likeness) -> bool:
    """Whether what was parsed as a plain pickle is one. Text and raw numbers can start like a pickle by chance."""
    if any(map(_calls_code, file.pickles)):
        return True
    first = file.pickles[0]
    if first.fault:
        return likeness is Likeness.SURE and first.may_go_on
    return has_magic or file.pickles[-1].end == file.source.size or likeness is Likeness.SURE


def _calls_code(pickle: Pickle) -> bool:
    """Whether it has a call as a list of words does not spell by chance."""
    has_name = any(str(name).replace(".", "_").isidentifier() for name in pickle.globals.values())
    return has_name and any(not isinstance(call.args, str) for call in pickle.calls)


def _is_cloudpickles(name: Global) -> bool:
    """Whether it is one of the names that cloudpickle rebuilds a function with."""
    return name.module.partition(".")[0] == "cloudpickle" and name.name.isidentifier()


def _may_import(source: Source, head: bytes) -> bool:
    """Whether Python would run a line of it as a path file. It passes over any other line, whatever that holds."""
    if not source.name.endswith(".pth"):
        return False
    if source.size > _LONGEST_PATH_FILE:
        return signatures.is_path_file(source.name, head)
    return bool(signatures.IMPORT_LINE.search(source.read(0, source.size)))


def _went_by_its_name(file: File) -> bool:
    """Whether it was counted as part of a set, and its content never bore that out."""
    return not file.pickles and (file.format == FileFormat.DCP_DATA or bool(file.errors))


def _may_hold_more(file: File) -> bool:
    """Whether it may be a container with members that were not read with it."""
    if file.other_members is not None:
        return bool(file.other_members)
    return not file.format.is_distributed and file.format not in (FileFormat.SHARD_INDEX, FileFormat.TRAINER_STATE)


def _is_part_of(file: File, member: Member) -> bool:
    if file.format == FileFormat.TORCH_TAR:
        return member.name in signatures.TORCH_TAR_MEMBERS and not file.errors
    return file.other_members is not None and member.header_offset not in file.other_members
