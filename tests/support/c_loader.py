"""Runs SavedModels in libtensorflow's C++ loader, which TensorFlow Serving is built on, through its C API.

It is a program, `c_loader.py LIBRARY FOLDER`, because the library cannot share a process with Python's TensorFlow.
FOLDER/calls.pickle maps a model's path to a list of (arrays by tensor name, tensor names by output name).
FOLDER/replies.pickle gets, for each call, its arrays by output name or its error as text.
"""

import ctypes
import pickle
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

DTYPES = {1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 9: "int64", 10: "bool"}
CODES = {name: code for code, name in DTYPES.items()}
P = c_void_p
PROTOTYPES = {
    "TF_NewStatus": (P,),
    "TF_GetCode": (c_int, P),
    "TF_Message": (c_char_p, P),
    "TF_NewGraph": (P,),
    "TF_NewSessionOptions": (P,),
    "TF_LoadSessionFromSavedModel": (P, P, P, c_char_p, P, c_int, P, P, P),
    "TF_GraphOperationByName": (P, P, c_char_p),
    "TF_AllocateTensor": (P, c_int, P, c_int, c_size_t),
    "TF_TensorData": (P, P),
    "TF_TensorByteSize": (c_size_t, P),
    "TF_TensorType": (c_int, P),
    "TF_NumDims": (c_int, P),
    "TF_Dim": (c_int64, P, c_int),
    "TF_SessionRun": (None, P, P, P, P, c_int, P, P, c_int, P, c_int, P, P),
}


class Output(ctypes.Structure):
    _fields_ = [("operation", P), ("index", c_int)]


def c_array(kind, values):
    values = list(values)
    return (kind * len(values))(*values)


class Model:
    """Frees nothing: the process is short-lived."""

    def __init__(self, library, path):
        self.c, self.graph, self.status = library, library.TF_NewGraph(), library.TF_NewStatus()
        options, tags = library.TF_NewSessionOptions(), c_array(c_char_p, [b"serve"])
        self.session = library.TF_LoadSessionFromSavedModel(
            options, None, path.encode(), tags, 1, self.graph, None, self.status
        )
        if library.TF_GetCode(self.status):
            raise RuntimeError(library.TF_Message(self.status).decode())

    def run(self, feeds, fetches):
        results = c_array(P, [None] * len(fetches))
        given = self.outputs(feeds), c_array(P, map(self.tensor, feeds.values())), len(feeds)
        wanted = self.outputs(fetches.values()), results, len(fetches)
        self.c.TF_SessionRun(self.session, None, *given, *wanted, None, 0, None, self.status)
        if self.c.TF_GetCode(self.status):
            return self.c.TF_Message(self.status).decode()
        return dict(zip(fetches, map(self.array, results), strict=True))

    def outputs(self, names):
        parts = (name.split(":") for name in names)
        found = (Output(self.c.TF_GraphOperationByName(self.graph, op.encode()), int(index)) for op, index in parts)
        return c_array(Output, found)

    def tensor(self, array):
        shape = c_array(c_int64, array.shape)
        tensor = self.c.TF_AllocateTensor(CODES[array.dtype.name], shape, array.ndim, array.nbytes)
        ctypes.memmove(self.c.TF_TensorData(tensor), array.tobytes(), array.nbytes)
        return tensor

    def array(self, tensor):
        content = ctypes.string_at(self.c.TF_TensorData(tensor), self.c.TF_TensorByteSize(tensor))
        shape = [self.c.TF_Dim(tensor, axis) for axis in range(self.c.TF_NumDims(tensor))]
        return np.frombuffer(content, DTYPES[self.c.TF_TensorType(tensor)]).reshape(shape)


if __name__ == "__main__":
    library, folder = ctypes.CDLL(sys.argv[1]), Path(sys.argv[2])
    for name, (result, *arguments) in PROTOTYPES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    replies = {}
    for path, calls in pickle.loads((folder / "calls.pickle").read_bytes()).items():
        model = Model(library, path)
        replies[path] = [model.run(*call) for call in calls]
    (folder / "replies.pickle").write_bytes(pickle.dumps(replies))
