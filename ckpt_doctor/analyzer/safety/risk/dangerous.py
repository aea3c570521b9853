"""Names that run code or touch files, memory or the network. Nothing rests on this list being complete.

A name that is missing here is unknown, which is an error too. What this list adds is that no `--trust` lifts it.
"""

from ckpt_doctor.analyzer.safety.aliases import importable
from ckpt_doctor.pickles.nodes import Global

# A module stands for all that is in it.
_BY_EFFECT = {
    "runs programs or changes the process": """
        os posix nt sys subprocess _posixsubprocess commands popen2 pty pipes platform signal multiprocessing asyncio
        threading _thread concurrent webbrowser atexit ensurepip pip venv setuptools distutils _osx_support _aix_support
        uuid._get_command_stdout uuid._popen torch.utils.collect_env torch.utils.cpp_extension torch.utils.bottleneck
        numpy.distutils numpy.testing builtins.exit builtins.quit builtins.input builtins.breakpoint builtins.help
    """,
    "runs code": """
        builtins.eval builtins.exec builtins.execfile builtins.compile builtins.__import__ builtins.apply builtins.map
        builtins.filter builtins.__build_class__ runpy importlib imp zipimport pkgutil pydoc code codeop timeit pdb bdb
        profile cProfile trace doctest idlelib lib2to3 logging.config types.FunctionType types.CodeType
        types.LambdaType types.MethodType functools.reduce _functools.reduce itertools.starmap typing.get_type_hints
        torch.hub torch.compile torch.package torch.fx.graph_module torch.ops torch._ops torch.classes numpy.f2py
        torch.jit.annotations torch.jit.unsupported_tensor_ops sympy.sympify sympy.core.sympify pandas.eval
        hydra.utils hydra._internal
    """,
    "reaches any object of the process": """
        builtins.setattr builtins.delattr builtins.globals builtins.locals builtins.vars gc inspect
        operator.attrgetter operator.methodcaller operator.call _operator.attrgetter _operator.methodcaller
        _operator.call torch._utils._import_dotted_name torch.serialization.add_safe_globals
        torch._weights_only_unpickler
    """,
    "unpickles other data": """
        pickle _pickle cPickle marshal shelve dill cloudpickle joblib yaml torch.load torch.serialization.load
        torch.serialization._load torch.serialization._legacy_load torch.jit.load torch.jit._serialization numpy.load
        numpy.loads pandas.read_pickle pandas.io
    """,
    "reads or writes files": """
        builtins.open builtins.file io.open io.FileIO _io.open _io.FileIO _io.open_code codecs.open shutil tempfile
        fileinput linecache glob dbm sqlite3 _sqlite3 zipfile tarfile gzip bz2 lzma logging.FileHandler
        logging.handlers argparse.FileType torch.save torch.serialization.save torch.from_file numpy.save numpy.savez
        numpy.savetxt numpy.loadtxt numpy.fromfile numpy.memmap numpy.lib.npyio numpy.lib._npyio_impl
    """,
    "touches raw memory": "ctypes _ctypes cffi mmap numpy.ctypeslib numpy.lib.stride_tricks",
    "uses the network": """
        socket _socket ssl http urllib.request urllib3 requests httpx aiohttp ftplib smtplib imaplib poplib telnetlib
        socketserver xmlrpc
    """,
}
_EFFECTS = {name: effect for effect, names in _BY_EFFECT.items() for name in names.split()}
# What a module has imported can be named through it: `torch.serialization` and `os.system`.
_REEXPORTED = {"eval": "runs code", "exec": "runs code", "Popen": "runs programs", "check_output": "runs programs"}


def danger_of(name: Global) -> str | None:
    """What the name does, if that is dangerous however it is used."""
    name = importable(name)
    module, path = name.module.split(".")[:16], name.name.split(".")[:16]
    if any(part.startswith("__") and part.endswith("__") for part in path[1:]) or "__builtins__" in path:
        return "reaches any object of the process"
    routes = [module + path, *([part.lstrip("_"), *path[i + 1 :]] for i, part in enumerate(path[:-1]))]
    prefixes = (".".join(route[:length]) for route in routes for length in range(1, len(route) + 1))
    return next((_EFFECTS[prefix] for prefix in prefixes if prefix in _EFFECTS), _REEXPORTED.get(path[-1]))
