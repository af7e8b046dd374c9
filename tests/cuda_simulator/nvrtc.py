"""How CuPy uses NVRTC here: it stops at PTX, notes each source, and parses its headers once."""

import atexit
import tempfile

from . import device, driver


def adjust(compiler):
    """`compiler` is the module `cupy.cuda.compiler`."""
    architecture = "-arch=compute_{}{}".format(*device.COMPUTE_CAPABILITY)
    compiler._get_arch_for_options_for_nvrtc = lambda arch=None: (architecture, "ptx")
    _note_sources(compiler)
    _precompile_headers(compiler._NVRTCProgram)


def _note_sources(compiler):
    compile_and_load = compiler._compile_module_with_cache

    def noting_the_source(source, *arguments, **options):
        driver.source_being_loaded.set(source)
        return compile_and_load(source, *arguments, **options)

    compiler._compile_module_with_cache = noting_the_source


def _precompile_headers(program_class):
    """They are three quarters of a small kernel's time.

    CuPy has a switch for this, but it leaves NVRTC's files in the working directory.
    """
    folder = tempfile.TemporaryDirectory(prefix="nvrtc-")  # they serve only this process
    atexit.register(folder.cleanup)
    precompiling = "--pch", f"--pch-dir={folder.name}", "--pch-messages=false"
    compile_program = program_class.compile

    def with_precompiled_headers(program, options=(), log_stream=None):
        extra = precompiling if "#include" in program.src else ()
        return compile_program(program, (*options, *extra), log_stream)

    program_class.compile = with_precompiled_headers
