"""Known names of the standard library and numpy."""

from ckpt_doctor.analyzer.risk import habits
from ckpt_doctor.analyzer.risk.calls import BIT_GENERATORS, DTYPE_CODES
from ckpt_doctor.analyzer.risk.known.entry import Known
from ckpt_doctor.analyzer.weights_only.releases import EXCEPTIONS

_FORGES_POINTERS = "can forge a pointer"

ENTRIES = (
    Known("a built-in container", habits.container, "builtins: set frozenset list tuple dict collections: Counter"),
    Known("an ordered dict", habits.ordered_dict, "collections: OrderedDict"),
    Known("a dict with a default", habits.default_dict, "collections: defaultdict"),
    Known("a queue", habits.deque, "collections: deque"),
    Known("bytes", habits.byte_string, "builtins: bytes bytearray _codecs: encode"),
    Known(
        "a plain value",
        habits.literal,
        """
        builtins: int float bool str range
        datetime: date timedelta  decimal: Decimal  fractions: Fraction  re: _compile
        logging: getLogger
        """,
    ),
    Known("a plain value", habits.complex_number, "builtins: complex"),
    Known("a plain value", habits.built, "builtins: slice  datetime: datetime time timezone  time: struct_time"),
    Known(
        "a function kept as a setting",
        habits.mentioned,
        "builtins: abs len max min round sum  numpy: exp log max mean median min sqrt sum tanh",
    ),
    Known("an array of numbers", habits.typed_array, "array: array"),
    Known("a plain value", habits.filled, "builtins: object  uuid: UUID"),
    Known("an array of numbers", habits.rebuilt, "array: _array_reconstructor"),
    Known(
        "a path",
        habits.literal,
        "pathlib: Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath",
    ),
    Known("a bag of settings", habits.filled, "argparse: Namespace  collections: ChainMap UserDict UserList"),
    Known("a bag of settings", habits.built, "types: SimpleNamespace"),
    Known("an enum", habits.member, "uuid: SafeUUID  re: RegexFlag"),
    Known("a function with some arguments set", habits.built, "functools: partial"),
    Known("the state of a random generator", habits.built, "random: Random"),
    Known("a file in memory", habits.filled, "_io: BytesIO"),
    Known("an exception", habits.built, "builtins: " + " ".join(name.partition(".")[2] for name in EXCEPTIONS)),
    Known(
        "a type annotation or constant",
        habits.mentioned,
        "typing: Any Dict List Tuple Optional Union  builtins: Ellipsis NotImplemented",
    ),
    Known("a type annotation", habits.subscript, "_operator: getitem", "reads from any container"),
    Known("the type of a constant", habits.type_of_a_constant, "builtins: type", "can make a class"),
    Known("an attribute's lookup", habits.rebuilt, "builtins: getattr", "reads any attribute of any object"),
    Known("an object's creation", habits.reconstructor, "copyreg: _reconstructor", "runs any class's constructor"),
    Known("an object's creation", habits.built, "copyreg: __newobj__", "creates any object"),
    Known("a numpy array", habits.numpy_array, "numpy.core.multiarray: _reconstruct", _FORGES_POINTERS),
    Known("a numpy array", habits.rebuilt, "numpy.core.numeric: _frombuffer"),
    Known("a numpy array", habits.mentioned, "numpy: matrix ndarray", _FORGES_POINTERS),
    Known("a numpy scalar", habits.numpy_scalar, "numpy.core.multiarray: scalar", _FORGES_POINTERS),
    Known("a numpy dtype", habits.numpy_dtype, "numpy: dtype"),
    Known(
        "a numpy dtype",
        habits.mentioned,
        "numpy: bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
        " complex128 object_ str_ numpy.dtypes: " + " ".join(kind.name for kind in DTYPE_CODES),
    ),
    Known(
        "numpy's random generator",
        habits.random_generator,
        "numpy.random._pickle: __bit_generator_ctor __generator_ctor __randomstate_ctor",
    ),
    Known("numpy's random generator", habits.built, "numpy.random.bit_generator: __pyx_unpickle_SeedSequence"),
    Known(
        "numpy's random generator",
        habits.mentioned,
        "numpy.random.mtrand: RandomState  numpy.random._generator: Generator "
        "numpy.random.bit_generator: SeedSequence "
        + " ".join(f"{kind.module}: {kind.name}" for kind in BIT_GENERATORS.values()),
    ),
)
