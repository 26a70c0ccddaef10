"""Simulated GPUs. llama.cpp's RPC backend presents a CPU in another process as a GPU device."""

import contextlib
import ctypes
import multiprocessing
import socket
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import llama_cpp

from benchmarks.external_data import fetch_llama_cpp_python_source
from benchmarks.waiting import wait_until
from ferrule.server.engine.backend.runtime import bind_ggml_function, initialize_backend

_HOST = "127.0.0.1"


@contextlib.contextmanager
def run_rpc_devices(build_directory, num_devices):
    """Yield an executor whose process sees the GPUs RPC0, RPC1 and so on."""
    library, spawn = _build_library(build_directory), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(num_devices):
            with socket.create_server((_HOST, 0)) as listener:
                ports.append(listener.getsockname()[1])
            server = spawn.Process(target=_serve_device, args=(library, ports[-1]))
            server.start()
            stack.callback(server.kill)
            wait_until(lambda: _is_listening(ports[-1]))
        yield stack.enter_context(
            ProcessPoolExecutor(1, spawn, initializer=_register_devices, initargs=(library, ports))
        )


def _build_library(build_directory):
    ggml = fetch_llama_cpp_python_source() / "vendor/llama.cpp/ggml"
    sources = [ggml / f"src/ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "transport", "log")]
    lib_directory = Path(llama_cpp.__file__).parent / "lib"
    library = build_directory / "librpc.so"
    compile_flags = ["-std=c++17", "-fPIC", "-shared", f"-I{ggml}/include", f"-I{ggml}/src"]
    link_flags = [f"-L{lib_directory}", "-lggml-base", f"-Wl,-rpath,{lib_directory}"]
    subprocess.run(["c++", *compile_flags, *sources, *link_flags, "-o", library], check=True)
    return library


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _serve_device(library, port):
    cpu = bind_ggml_function("ggml_backend_dev_by_name", ctypes.c_void_p, ctypes.c_char_p)(b"CPU")
    num_threads = num_devices = ctypes.c_size_t(1)
    ctypes.CDLL(library).ggml_backend_rpc_start_server(
        f"{_HOST}:{port}".encode(), None, num_threads, num_devices, (ctypes.c_void_p * 1)(cpu)
    )


def _register_devices(library, ports):
    initialize_backend()
    add_server = ctypes.CDLL(library).ggml_backend_rpc_add_server
    add_server.restype = ctypes.c_void_p
    register_backend = bind_ggml_function("ggml_backend_register", None, ctypes.c_void_p)
    for port in ports:
        register_backend(add_server(f"{_HOST}:{port}".encode()))
