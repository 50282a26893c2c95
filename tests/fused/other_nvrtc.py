"""`cupy.cuda.nvrtc`, as far as cuprnn uses it, over another version of the library than CuPy's."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p


class Nvrtc:
    class NVRTCError(RuntimeError):
        pass

    def __init__(self, folder):
        # The second opens the first by its bare name, which finds what is loaded already.
        names = "libnvrtc-builtins.so.*", "libnvrtc.so.*"
        _, self._library = (ctypes.CDLL(str(next(folder.rglob(name)))) for name in names)

    def getVersion(self):
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        return major.value, minor.value

    def getSupportedArchs(self):
        found = (c_int * 256)()
        self._call("GetSupportedArchs", found)
        return tuple(filter(None, found))

    def createProgram(self, text, name, headers, names):
        planner, lists = c_void_p(), (_strings(headers), _strings(names))
        self._call("CreateProgram", byref(planner), text.encode(), name.encode(), len(names), *lists)
        return planner

    def compileProgram(self, planner, options):
        self._call("CompileProgram", planner, len(options), _strings([each.encode() for each in options]))

    def getCUBIN(self, planner):
        return self._fetch("CUBIN", planner)

    def getProgramLog(self, planner):
        return self._fetch("ProgramLog", planner).decode()

    def destroyProgram(self, planner):
        self._call("DestroyProgram", byref(planner))

    def _fetch(self, what, planner):
        """Without the last byte, as CuPy gives it."""
        size = c_size_t()
        self._call(f"Get{what}Size", planner, byref(size))
        found = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", planner, found)
        return found.raw[:-1]

    def _call(self, name, *arguments):
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise self.NVRTCError(f"nvrtc{name} gave status {status}")


def _strings(values):
    return (c_char_p * len(values))(*values)
