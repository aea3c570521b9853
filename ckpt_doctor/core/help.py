"""The next step that a finding offers: words, and perhaps a command to paste."""

from ckpt_doctor.core.text import quote


class Command(str):
    """A ckpt-doctor command as it is pasted, with the words that it was made from."""

    verb: str
    arguments: tuple[str, ...]


def command(verb: str, path: str, *flags: str) -> Command:
    """Quote a ckpt-doctor command for the shell."""
    operand = f"./{path}" if path.startswith("-") else path
    made = Command(" ".join(["ckpt-doctor", verb, *map(quote, [operand, *flags])]))
    made.verb, made.arguments = verb, (operand, *flags)
    return made


class Help(str):
    """The text `words: command`, which keeps its two parts, so that no report has to parse it."""

    words: str
    command: str
    _first_clause = ""

    def __new__(cls, words: str, command: str = "") -> "Help":
        made = super().__new__(cls, f"{words}: {command}" if command else words)
        made.words, made.command = words, command
        return made

    @classmethod
    def of(cls, text: str) -> "Help":
        """Take plain text as words without a command."""
        return text if isinstance(text, Help) else cls(text)

    def after(self, words: str) -> "Help":
        """The same help, with `words` as a first clause."""
        made = Help(f"{words}; {self.words}", self.command)
        made._first_clause = words
        return made

    def without_offer(self) -> "Help":
        """What is left of it if its command would not work."""
        return Help(self._first_clause or self.words)


COPY_AGAIN = Help("copy or download the file again")
SAME_SAVE = Help("replace it with the file of this rank from the same save")
FETCH_FROM_NODE = Help("fetch it from the node that wrote it, or give that node's folder as a further PATH")
MEMBER_AS_PATH = Help("if a checkpoint is inside, unpack it, or give it as the path: ARCHIVE/MEMBER")
