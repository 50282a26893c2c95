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
        program, lists = c_void_p(), (_strings(headers), _strings(names))
        self._call("CreateProgram", byref(program), text.encode(), name.encode(), len(names), *lists)
        return program

    def compileProgram(self, program, options):
        self._call("CompileProgram", program, len(options), _strings([each.encode() for each in options]))

    def getCUBIN(self, program):
        return self._fetch("CUBIN", program)

    def getProgramLog(self, program):
        return self._fetch("ProgramLog", program).decode()

    def destroyProgram(self, program):
        self._call("DestroyProgram", byref(program))

    def _fetch(self, what, program):
        """Without the last byte, as CuPy gives it."""
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        found = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, found)
        return found.raw[:-1]

    def _call(self, name, *arguments):
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise self.NVRTCError(f"nvrtc{name} gave status {status}")


def _strings(values):
    return (c_char_p * len(values))(*values)
