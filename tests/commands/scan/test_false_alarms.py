"""What other libraries really pickle passes the gate, and the same names fail it when they are put to another use."""

import copyreg
import functools
import http
import inspect
import mailbox
import os
import pickle
import subprocess
import sys
import types

import joblib
import numpy as np
import pytest
import sentence_transformers
import torch
from sklearn import compose, ensemble, impute, linear_model, model_selection, neighbors, pipeline, preprocessing, svm
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.neighbors import _kd_tree

from ckpt_doctor import allowlist, scan
from tests.support import real_torch
from tests.support.crafted import Calls, saved, text, zipped

pytestmark = pytest.mark.filterwarnings("ignore")
FEATURES = np.random.default_rng(0).integers(0, 9, (12, 2)).astype(float)
LABELS = np.arange(12) % 3
SCALING = compose.ColumnTransformer([("scale", preprocessing.StandardScaler(), [0])], remainder="passthrough")
ESTIMATORS = {
    "pipeline": pipeline.make_pipeline(SCALING, linear_model.LogisticRegression()),
    "forest": ensemble.RandomForestClassifier(2),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=1),
    "histograms": ensemble.HistGradientBoostingClassifier(max_iter=1),
    "categories": ensemble.HistGradientBoostingClassifier(max_iter=1, categorical_features=[1]),
    "splines": preprocessing.SplineTransformer(),
    "imputer": impute.IterativeImputer(),
    "kernels": GaussianProcessRegressor(kernels.ExpSineSquared() ** 2, alpha=9.0, optimizer=None),
    "splitter": linear_model.LassoCV(cv=model_selection.LeaveOneOut()),
    "cached": pipeline.make_pipeline(svm.SVC(), memory=joblib.Memory()),
    "neighbours": neighbors.KNeighborsClassifier(2, algorithm="kd_tree"),
    "search": model_selection.GridSearchCV(svm.SVC(), {"C": [1, 2], "kernel": ["rbf"]}, cv=2, scoring="accuracy"),
}


def risky(path, **options):
    report = scan(path, torch="2.13", **options)
    names = {each.name: each.risk for file in report.files for each in file.globals if each.risk != "known"}
    assert bool(report.errors) == bool(names) or options
    return names


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_fitted_estimator_is_known(tmp_path, kind, protocol):
    (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(ESTIMATORS[kind].fit(FEATURES, LABELS), protocol))

    assert risky(path) == {}


ORDINARY = {
    "signature": lambda: inspect.signature(lambda size=1, *names: None),
    "data of dangerous modules": lambda: [http.HTTPStatus.OK, os.stat("."), subprocess.CompletedProcess(["ls"], 0)],
    "masked": lambda: np.ma.masked_less(np.arange(3.0), 1),
    "text": lambda: [(words := TfidfVectorizer()), words.fit_transform(["one two", "two three"])],
    "embedding": lambda: sentence_transformers.SentenceTransformerTrainingArguments("out", report_to=[]),
    "reranker": lambda: sentence_transformers.CrossEncoderTrainingArguments("out", report_to=[]),
    "called partial": lambda: Calls(functools.partial(range, 3)),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_contents_are_known_and_load_with_the_allowlist(tmp_path, kind):
    path = saved(ORDINARY[kind](), tmp_path / "in.pt")

    result = allowlist(path, torch="2.13")

    assert risky(path) == {}
    assert result.complete == (real_torch.truth(path)[0] != "needs-rewrite")
    if result.complete:
        assert real_torch.load_after(result.code, path) is not None


class Sized:
    """Python pickles this through `partial(Sized.__new__, ...)` below protocol 4."""

    def __new__(cls, *, size):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": 3}


def test_a_class_that_is_created_through_a_partial_is_judged_by_itself(tmp_path):
    path = saved(Sized(size=3), tmp_path / "in.pt")

    assert risky(path) == {f"{__name__}.Sized": "unknown"}
    assert scan(path, trust=f"{__name__}.Sized").errors == []


def called(function, *args):
    return Calls(functools.partial(function, *args))


MASKED = np.ma.masked_all(1).__reduce__()[0]
OBJECT_DTYPE = Calls(functools.partial(np.dtype, "O8", False, True), state=np.dtype("O").__reduce__()[2])
MISUSES = {
    "partial of a command": (called(os.system, "true"), "posix.system", "dangerous"),
    "partial of a stranger": (called(mailbox.mbox, "box"), "mailbox.mbox", "unknown"),
    "partial that forges": (called(np.ndarray, (1,), "O", b"A" * 8), "numpy.ndarray", "dangerous"),
    "partial that allocates": (called(bytearray, 10**12), "builtins.bytearray", "unknown"),
    "partial with keywords": (Calls(functools.partial(bytearray, source=10**12)), "builtins.bytearray", "unknown"),
    "partial that hides a dtype": (
        Calls(np.float32(1).__reduce__()[0], OBJECT_DTYPE, b"A" * 8),
        "numpy._core.multiarray.scalar",
        "dangerous",
    ),
    "partial that hides a class": (
        Calls(torch._utils._rebuild_parameter, called(types.SimpleNamespace), True, None),
        "torch._utils._rebuild_parameter",
        "unknown",
    ),
    "any class through newObj": (Calls(_kd_tree.newObj, np.ndarray), "sklearn.neighbors._kd_tree.newObj", "dangerous"),
    "too few masked objects": (
        Calls(MASKED, np.ma.MaskedArray, np.ndarray, (0,), "b", state=(1, (9,), np.dtype("O"), 0, [1], b"", None)),
        "numpy.ma.core._mareconstruct",
        "dangerous",
    ),
    "memmap called": (Calls(np.memmap, "file", "u1", "w+", 0, 1), "numpy.memmap", "dangerous"),
    "memmap passed on": (functools.partial(np.memmap, "file"), "numpy.memmap", "dangerous"),
    "cache called": (Calls(joblib.Memory, "folder"), "joblib.memory.Memory", "dangerous"),
    "cache's method": (Calls(getattr, joblib.Memory(), "eval"), "builtins.getattr", "dangerous"),
    "estimator called": (Calls(svm.SVC, 1), "sklearn.svm._classes.SVC", "unknown"),
    "the rest of inspect": (Calls(inspect.currentframe), "inspect.currentframe", "dangerous"),
    "through a signature": (Calls(getattr, inspect.Signature, "from_callable"), "builtins.getattr", "dangerous"),
    "arguments called": (
        Calls(sentence_transformers.CrossEncoderTrainingArguments, "out"),
        "sentence_transformers.cross_encoder.training_args.CrossEncoderTrainingArguments",
        "dangerous",
    ),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_another_use_of_the_same_names_is_an_error(tmp_path, misuse):
    value, name, risk = MISUSES[misuse]

    assert risky(saved(value, tmp_path / "in.pt"))[name] == risk


def test_a_partial_that_is_called_before_it_gets_a_harmless_state_is_dangerous(tmp_path):
    early = b"cfunctools\npartial\ncbuiltins\nbytearray\n\x85Rq\x00K\x09\x85R"
    path = zipped(b"\x80\x02" + early + b"h\x00(cbuiltins\nrange\n)}Ntb\x86.", tmp_path / "in.pt")

    assert risky(path) == {"functools.partial": "dangerous"}


@pytest.mark.parametrize(("key", "expected"), [("subclass", {}), ("other", {"numpy.ndarray": "unknown"})])
def test_joblibs_wrapper_may_hold_an_arrays_class_only_where_it_does(tmp_path, key, expected):
    wrapper = b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}" + text(key) + b"cnumpy\nndarray\nsb."

    assert risky(zipped(wrapper, tmp_path / "in.pt")) == expected


def test_arguments_that_unsloth_generated_load_without_its_module(tmp_path, monkeypatch):
    module = types.ModuleType("UnslothSFTTrainer")
    module.UnslothSFTConfig = type("UnslothSFTConfig", (), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        arguments = Calls(copyreg._reconstructor, module.UnslothSFTConfig, object, None, state={"max_steps": 60})
        path = saved(arguments, tmp_path / "training_args.bin")

    result = allowlist(path, torch="2.13")

    assert risky(path) == {}
    assert real_torch.load_after(result.code, path).max_steps == 60
