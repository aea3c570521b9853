"""Known names of the standard library and numpy."""

from ckpt_doctor.analyzer.safety.calls import BIT_GENERATORS, DTYPE_CODES
from ckpt_doctor.analyzer.safety.releases import EXCEPTIONS
from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import Known

_FORGES_POINTERS = "can forge a pointer"

ENTRIES = (
    Known("a built-in container", usage.container, "builtins: set frozenset list tuple dict collections: Counter"),
    Known("an ordered dict", usage.ordered_dict, "collections: OrderedDict"),
    Known("a dict with a default", usage.default_dict, "collections: defaultdict"),
    Known("a queue", usage.deque, "collections: deque"),
    Known("bytes", usage.byte_string, "builtins: bytes bytearray _codecs: encode"),
    Known(
        "a plain value",
        usage.literal,
        """
        builtins: int float bool str range
        datetime: date timedelta  decimal: Decimal  fractions: Fraction  re: _compile
        logging: getLogger
        """,
    ),
    Known("a plain value", usage.complex_number, "builtins: complex"),
    Known("a plain value", usage.built, "builtins: slice  datetime: datetime time timezone  time: struct_time"),
    Known(
        "a function kept as a setting",
        usage.mentioned,
        "builtins: abs len max min round sum  numpy: exp expm1 log log1p max mean median min sqrt sum tanh",
    ),
    Known("an array of numbers", usage.typed_array, "array: array"),
    Known("a plain value", usage.filled, "builtins: object  uuid: UUID"),
    Known("an array of numbers", usage.rebuilt, "array: _array_reconstructor"),
    Known(
        "a path",
        usage.literal,
        "pathlib: Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath",
    ),
    Known("a bag of settings", usage.filled, "argparse: Namespace  collections: ChainMap UserDict UserList"),
    Known("a bag of settings", usage.built, "types: SimpleNamespace"),
    Known("an enum", usage.member, "uuid: SafeUUID  re: RegexFlag"),
    # These are data, though their modules can do harm.
    Known("the signature of a function", usage.built, "inspect: Parameter Signature"),
    Known("a missing default or annotation", usage.mentioned, "inspect: _empty"),
    Known("an enum", usage.member, "inspect: _ParameterKind  http: HTTPMethod HTTPStatus  socket: AddressFamily"),
    Known("a named tuple", usage.built, "os: stat_result terminal_size  posix: uname_result  inspect: FullArgSpec"),
    Known("the result of a command", usage.filled, "subprocess: CompletedProcess"),
    Known("a function with some arguments set", usage.built, "functools: partial"),
    Known("the state of a random generator", usage.built, "random: Random"),
    Known("a file in memory", usage.filled, "_io: BytesIO"),
    Known("an exception", usage.built, "builtins: " + " ".join(name.partition(".")[2] for name in EXCEPTIONS)),
    Known(
        "a type annotation or constant",
        usage.mentioned,
        "typing: Any Dict List Tuple Optional Union  builtins: Ellipsis NotImplemented",
    ),
    Known("a type annotation", usage.subscript, "_operator: getitem", "reads from any container"),
    Known("the type of a constant", usage.type_of_a_constant, "builtins: type", "can make a class"),
    Known("an attribute's lookup", usage.rebuilt, "builtins: getattr", "reads any attribute of any object"),
    Known("an object's creation", usage.reconstructor, "copyreg: _reconstructor", "runs any class's constructor"),
    Known("an object's creation", usage.built, "copyreg: __newobj__", "creates any object"),
    Known("a numpy array", usage.numpy_array, "numpy.core.multiarray: _reconstruct", _FORGES_POINTERS),
    Known("a numpy array", usage.rebuilt, "numpy.core.numeric: _frombuffer"),
    Known(
        "a numpy array", usage.mentioned, "numpy: ndarray  numpy|numpy.matrixlib.defmatrix: matrix", _FORGES_POINTERS
    ),
    Known("a numpy array", usage.mentioned, "numpy: memmap", "reads or writes files"),
    Known("a masked array", usage.masked_array, "numpy.ma.core: _mareconstruct", _FORGES_POINTERS),
    Known("a masked array", usage.mentioned, "numpy.ma|numpy.ma.core: MaskedArray"),
    Known("a numpy scalar", usage.numpy_scalar, "numpy.core.multiarray: scalar", _FORGES_POINTERS),
    Known("a numpy dtype", usage.numpy_dtype, "numpy: dtype"),
    Known(
        "a numpy dtype",
        usage.mentioned,
        "numpy: bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
        " complex128 object_ str_ floating integer number numpy.dtypes: " + " ".join(kind.name for kind in DTYPE_CODES),
    ),
    Known(
        "numpy's random generator",
        usage.random_generator,
        "numpy.random._pickle: __bit_generator_ctor __generator_ctor __randomstate_ctor",
    ),
    Known("numpy's random generator", usage.built, "numpy.random.bit_generator: __pyx_unpickle_SeedSequence"),
    Known(
        "numpy's random generator",
        usage.mentioned,
        "numpy.random.mtrand: RandomState  numpy.random._generator: Generator "
        "numpy.random.bit_generator: SeedSequence "
        + " ".join(f"{kind.module}: {kind.name}" for kind in BIT_GENERATORS.values()),
    ),
)
