"""The code of every finding and cure. Programs test these strings, so none may change or go."""

from enum import Enum


class Code(str, Enum):
    """Each is explained in docs/findings.md. A member equals, hashes and prints as its string."""

    ACCESS_DENIED = "access-denied"
    AMBIGUOUS = "ambiguous"
    BAD_INDEX = "bad-index"
    BAD_LOG = "bad-log"
    BAD_TRAINER_STATE = "bad-trainer-state"
    CHECKSUM_MISMATCH = "checksum-mismatch"
    CLUSTER_FAILURE = "cluster-failure"
    CORRUPT = "corrupt"
    DANGEROUS_GLOBAL = "dangerous-global"
    HOLLOW_WEIGHTS = "hollow-weights"
    INPUT_CHANGED = "input-changed"
    IO_ERROR = "io-error"
    MISSING_FILE = "missing-file"
    MISSING_FORMAT = "missing-format"
    MISSING_PACKAGE = "missing-package"
    MISSING_RESUME_STATE = "missing-resume-state"
    MIXED_SHARDS = "mixed-shards"
    MOVED_BEST_CHECKPOINT = "moved-best-checkpoint"
    NAME_CLASH = "name-clash"
    NEEDS_ALLOWLIST = "needs-allowlist"
    NEEDS_REWRITE = "needs-rewrite"
    NETWORK_ERROR = "network-error"
    NO_RANGE_REQUESTS = "no-range-requests"
    NO_SUCH_KEY = "no-such-key"
    NO_WEIGHTS = "no-weights"
    NON_FINITE = "non-finite"
    NON_STANDARD_JSON = "non-standard-json"
    NOT_A_CHECKPOINT = "not-a-checkpoint"
    NOT_ALLOWLISTED = "not-allowlisted"
    OLD_TORCH = "old-torch"
    OTHER_TORCH = "other-torch"
    OUTPUT_BUSY = "output-busy"
    OUTPUT_EXISTS = "output-exists"
    OVER_LIMIT = "over-limit"
    OVERFLOW = "overflow"
    PARTIAL_WEIGHTS = "partial-weights"
    SECRET = "secret"
    TOKENS_NOT_COUNTED = "tokens-not-counted"
    TRUNCATED = "truncated"
    UNDETERMINED = "undetermined"
    UNFINISHED_SAVE = "unfinished-save"
    UNKNOWN_GLOBAL = "unknown-global"
    UNKNOWN_TORCH = "unknown-torch"
    UNSUPPORTED_LAYOUT = "unsupported-layout"
    UNSUPPORTED_TENSOR = "unsupported-tensor"
    USAGE = "usage"
    VERIFY_FAILED = "verify-failed"
    WILDCARD_TRUST = "wildcard-trust"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)
