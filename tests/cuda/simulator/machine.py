"""Builds kernels with the host compiler, and runs them over memory whose bounds are known."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
GLOBAL_BIT = 1 << 62

_CXX = [os.environ.get("CXX", "g++"), "-std=c++17", "-shared", "-fPIC", "-march=native", "-pipe"]
_CXX += ["-fno-strict-aliasing", "-fno-exceptions", "-fcf-protection=none", f"-I{HERE}"]
_POISONED = 2 << 20  # Bytes. Filling all of cuBLAS's workspace would take most of a test's time.
_SCALARS = {"int32": "int", "uint32": "Word", "int64": "Long"}


class Fault(AssertionError):
    """A kernel did what would be undefined on a GPU, or was launched wrongly."""


def digest(*parts):
    """Of the parts' text, with the files of a folder in place of each -I that names one."""
    total = hashlib.sha256(repr([part for part in parts if not part.startswith("-I")]).encode())
    for folder in (part[2:] for part in parts if part.startswith("-I")):
        for file in sorted(Path(folder).glob("*.*")):
            if file.suffix != ".py":
                total.update(file.read_bytes())
    return total.hexdigest()[:32]


def _signature_checks(code, arguments):
    """Static assertions that each argument has the names, offsets and types of its parameter."""

    def fields(struct, dtype):
        for name, (field, offset) in dtype.fields.items():
            yield f"__builtin_offsetof({struct}, {name}) == {offset}"
            yield f"sizeof({struct}::{name}) == {field.itemsize}"
            member = f"Plain<decltype({struct}::{name})>"
            if field.base.names:
                yield from fields(member, field.base)
            else:
                yield f"kSame<{member}, {_SCALARS.get(field.base.name, 'void*')}>"

    lines = [
        "template <class T> struct Unwrap { using Type = T; };",
        "template <class T, int N> struct Unwrap<T[N]> { using Type = T; };",
        "template <> struct Unwrap<const void*> { using Type = void*; };",
        "template <class T> using Plain = typename Unwrap<T>::Type;",
    ]
    structs = re.findall(r"const (\w+) p\d+", code)
    for struct, argument in zip(structs, arguments, strict=True):
        lines += [f"static_assert({check});" for check in fields(struct, argument.dtype)]
    return "\n".join(lines)


class Machine:
    def __init__(self, cache):
        self._cache = cache
        # The macros name the compiler's version, and the instructions that -march=native allows.
        macros = [*_CXX, "-dM", "-E", "-x", "c++", os.devnull]
        self._compiler = subprocess.check_output(macros, text=True)
        # A PyDLL keeps the interpreter's lock, so one launch runs at a time.
        path = self._build((HERE / "machine.cpp").read_text(), "-O2")
        self._library = library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
        library.launch.restype = ctypes.c_char_p
        library.holds.restype = ctypes.c_bool
        for function in (library.add_allocation, library.remove_allocation, library.holds):
            function.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
        self.seed = 0
        self.allocated = self.peak = 0

    def _build(self, code, *options):
        target = self._cache / f"{digest(code, self._compiler, *_CXX, *options)}.so"
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=self._cache) as folder:
                built = Path(folder) / "built.so"
                command = [*_CXX, *options, "-x", "c++", "-", "-o", built]
                done = subprocess.run(command, input=code, capture_output=True, text=True)
                if done.returncode:
                    raise Fault(done.stderr[-4000:])
                built.replace(target)
        return str(target)

    def compile(self, code, entry, options, capability, arguments):
        caller = f'extern "C" void body(void** a) {{ call_with({entry}, a); }}'
        source = "\n".join([code, _signature_checks(code, arguments), caller])
        flags = ["-O1", "-nostdlib", "-fvisibility-inlines-hidden", "-Wl,-Bsymbolic"]
        path = self._build(source, *flags, f"-DSIMULATED_ARCH={capability}", *options)
        return ctypes.PyDLL(path).body

    def launch(self, body, arguments, blocks, threads, shared_bytes):
        pointers = (ctypes.c_void_p * len(arguments))(*(a.ctypes.data for a in arguments))
        self.seed += 1
        if fault := self._library.launch(body, pointers, blocks, threads, shared_bytes, self.seed):
            raise Fault(fault.decode())

    def allocate(self, nbytes):
        """An owner, and the address of memory that lasts as long as the owner. It starts as NaN."""
        owner = np.empty(nbytes + 512, np.uint8)
        owner[:_POISONED] = 0xFF
        address = (owner.ctypes.data + 256) // 256 * 256 | GLOBAL_BIT
        self._library.add_allocation(address, nbytes)
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(owner, self._release, address, nbytes)
        return owner, address

    def adopt(self, storage):
        """Lets kernels use a torch storage. Returns the function that ends that."""
        block = storage.data_ptr() | GLOBAL_BIT, storage.nbytes()
        self._library.add_allocation(*block)
        return lambda: self._library.remove_allocation(*block)

    def _release(self, address, nbytes):
        self._library.remove_allocation(address, nbytes)
        self.allocated -= nbytes

    def bytes_at(self, address, nbytes):
        """Device memory as an array on the host."""
        if nbytes and not self._library.holds(address, nbytes):
            raise Fault(f"access to {nbytes} bytes out of bounds")
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address ^ GLOBAL_BIT), np.uint8)

    def count(self, work):
        """What the kernels that `work` launches do with memory."""
        names = ("bank_conflicts", "shared_accesses", "global_bytes_read")
        counters = {name: ctypes.c_long.in_dll(self._library, name) for name in names}
        counting = ctypes.c_bool.in_dll(self._library, "counting")
        for counter in counters.values():
            counter.value = 0
        counting.value = True
        try:
            work()
        finally:
            counting.value = False
        return {name: counter.value for name, counter in counters.items()}
