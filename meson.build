# No language is declared here: without a compiler the package installs with no kernel.
project(
  'xplinear',
  version: run_command(
    find_program('python', 'python3', native: true),
    '-c', 'import re; print(re.search(rb"__version__ = .([^\\x22]+)", open("src/xplinear/__init__.py", "rb").read())[1].decode())',
    check: true,
  ).stdout().strip(),
  meson_version: '>=1.3',
  default_options: [
    'buildtype=release',
    'cpp_std=c++17',
    'warning_level=2',
    # Free-threaded Python lacks this limited API, and meson-python asks only this option.
    'python.allow_limited_api=' + run_command(
      find_program('python', 'python3', native: true),
      '-c', 'import sysconfig; print("false" if sysconfig.get_config_var("Py_GIL_DISABLED") else "true")',
      check: true,
    ).stdout().strip(),
  ],
)

if get_option('python_package')
  python = import('python').find_installation(pure: false)
  find_caches = '''
import pathlib, sys
package = pathlib.Path(sys.argv[1], "src", "xplinear")
for module in package.rglob("__init__.py"):
    print(module.parent.relative_to(package) / "__pycache__")
'''
  caches = run_command(python, '-c', find_caches, meson.project_source_root(), check: true).stdout().split()
  install_subdir(
    'src/xplinear',
    install_dir: python.get_install_dir(),
    install_tag: 'python-runtime',
    exclude_directories: caches,
    exclude_files: ['_kernel/_xplinear_kernel.abi3.so', '_kernel/_xplinear_kernel.pyd'],
  )
endif

# Each has a header of its name in csrc/isa, and a row in csrc/isa/sets.hpp.
avx2 = ['-mavx2', '-mfma', '-mf16c']
instruction_sets = {
  'x86_64': {'avx2': avx2, 'avx512': avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']},
  'aarch64': {'neon': []},
}.get(host_machine.cpu_family(), {})
system = host_machine.system()
# Every Arm Mac has it, so compilers for them assume it.
dot_product = system == 'darwin' ? [] : ['-march=armv8.2-a+dotprod']
# These add only integer tiles to a set: [that set, more flags, an instruction of theirs].
integer_extensions = {
  'x86_64': {
    'avxvnni': ['avx2', [], '%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0'],
    'avx512vnni': ['avx512', ['-mavx512vnni'], 'vpdpbusd %%zmm0, %%zmm0, %%zmm0'],
  },
  'aarch64': {'neondot': ['neon', dot_product, 'sdot v0.4s, v0.16b, v0.16b']},
}.get(host_machine.cpu_family(), {})

# Each CPU's files in csrc/platform, on each system.
platform_files = {
  'linux': {'x86_64': ['linux', 'posix', 'x86'], 'aarch64': ['linux', 'posix']},
  'darwin': {'x86_64': ['macos', 'posix', 'x86'], 'aarch64': ['macos', 'posix']},
  'windows': {'x86_64': ['windows', 'x86']},
}.get(system, {}).get(host_machine.cpu_family(), [])

buildable = platform_files.length() > 0 and add_languages('cpp', native: false, required: get_option('kernel'))
if buildable
  cpp = meson.get_compiler('cpp')
  buildable = cpp.version().version_compare(cpp.get_id() == 'gcc' ? '>=11' : '>=12')
  # MSVC lacks vector extensions, and there GCC misaligns the vectors that it spills (its bug 54412).
  buildable = buildable and (system != 'windows' or cpp.get_id() == 'clang')
endif
# A cross file names the folder of another system's Python, which Meson cannot run and ask.
foreign_python = meson.get_external_property('python_prefix', '')
if buildable and get_option('python_package') and foreign_python == ''
  headers = python.dependency(required: false)
  buildable = headers.found() and cpp.has_header('Python.h', dependencies: headers)
endif
if not get_option('kernel').require(
  buildable,
  error_message: 'it needs x86-64 or 64-bit Arm, the Python headers, and GCC 11 or Clang 12; on Windows, CXX=clang++',
).allowed()
  subdir_done()
endif

# Only explicit FMAs are fused, so that every tile gives an output the same bits.
add_project_arguments('-ffp-contract=off', language: 'cpp')
# GCC would compile each tile twice, once for a stride of 1, and some functions again for a constant
# argument, for no gain.
add_project_arguments(cpp.get_supported_arguments('-fno-version-loops-for-strides', '-fno-ipa-cp-clone'), language: 'cpp')
# The tiles are unrolled and ordered by hand, so these passes of GCC's only take time.
by_hand = []
if host_machine.cpu_family() == 'x86_64' and cpp.get_id() == 'gcc'
  by_hand = ['-fno-schedule-insns2', '-fno-gcse', '-fno-gcse-after-reload', '-fno-tree-pre', '-fno-tree-partial-pre']
  by_hand += ['-fno-code-hoisting', '-fno-split-loops', '-fno-split-paths', '-fno-predictive-commoning']
endif
if system == 'windows'
  # The first would crash beside an older msvcp140.dll that another package has loaded.
  add_project_arguments('-D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR', '-DNOMINMAX', language: 'cpp')
  if cpp.get_define('__MINGW32__') != ''
    # Python does not look for the compiler's own DLLs on the PATH.
    add_project_link_arguments('-static-libstdc++', '-static-libgcc', language: 'cpp')
  endif
endif
emulation = []
if get_option('emulate')
  assert('avx2' in instruction_sets, 'Only the x86 instruction sets are emulated.')
  add_project_arguments('-DXPLINEAR_EMULATED', language: 'cpp')
  intrinsics = meson.project_source_root() / 'tests/kernel/native/emulated_intrinsics.hpp'
  emulation = avx2 + ['-include', intrinsics, '-Wno-psabi']
endif

libraries = []
foreach name, flags : instruction_sets
  libraries += static_library(
    name,
    'csrc/ops/kernels.cpp',
    cpp_args: [
      get_option('emulate') ? emulation : flags,
      by_hand,
      '-DXPLINEAR_ISA_HEADER="isa/@0@.hpp"'.format(name),
      '-DXPLINEAR_KERNELS=@0@_kernels'.format(name),
    ],
    include_directories: 'csrc',
    gnu_symbol_visibility: 'hidden',
  )
endforeach
integer_sets = {}
foreach name, flags : instruction_sets
  integer_sets += {name: [name, flags]}
endforeach
foreach name, extension : integer_extensions
  flags = instruction_sets[extension[0]] + extension[1]
  is_known = cpp.compiles('void f() { asm("@0@" ::); }'.format(extension[2]), args: flags, name: name)
  assert(is_known or foreign_python == '', 'A wheel for others needs every set, but the compiler lacks ' + name)
  # With an assembler that is too old for it, an extension has the tiles of its set.
  integer_sets += {name: is_known ? [name, flags] : integer_sets[extension[0]]}
endforeach
foreach name, header_and_flags : integer_sets
  libraries += static_library(
    name + '_integers',
    'csrc/ops/integer_kernels.cpp',
    cpp_args: [
      get_option('emulate') ? emulation : header_and_flags[1],
      '-DXPLINEAR_ISA_HEADER="isa/@0@.hpp"'.format(header_and_flags[0]),
      '-DXPLINEAR_INTEGER_TILES=@0@_integer_tiles'.format(name),
    ],
    include_directories: 'csrc',
    gnu_symbol_visibility: 'hidden',
  )
endforeach
libraries += static_library(
  'quantized_formats',
  [
    'csrc/formats/quantized/int4.cpp',
    'csrc/formats/quantized/kinds.cpp',
    'csrc/formats/quantized/transfer.cpp',
  ],
  include_directories: 'csrc',
  gnu_symbol_visibility: 'hidden',
)
libraries += static_library(
  'indexed',
  'csrc/ops/indexed/indexed.cpp',
  include_directories: 'csrc',
  gnu_symbol_visibility: 'hidden',
)
shared_sources = ['csrc/formats/transposing.cpp', 'csrc/runtime/pool.cpp', 'csrc/runtime/team.cpp']
foreach name : platform_files
  shared_sources += 'csrc/platform/@0@.cpp'.format(name)
endforeach
libraries += static_library(
  'shared_by_all_sets',
  shared_sources,
  dependencies: system == 'windows' ? [] : [dependency('threads'), dependency('dl')],
  include_directories: 'csrc',
  gnu_symbol_visibility: 'hidden',
)
# The libraries call into each other, so they are linked whole.
kernel = declare_dependency(link_whole: libraries, include_directories: 'csrc')

if not get_option('python_package')
  native_test = executable('native_test', 'tests/kernel/native/native_test.cpp', dependencies: kernel)
  test('native', native_test, timeout: 900)
elif foreign_python == ''
  python.extension_module(
    '_xplinear_kernel',
    'csrc/python/module.cpp',
    dependencies: kernel,
    limited_api: '3.11',
    install: true,
    subdir: 'xplinear/_kernel',
  )
else
  is_windows = system == 'windows'
  shared_module(
    '_xplinear_kernel',
    'csrc/python/module.cpp',
    dependencies: kernel,
    cpp_args: ['-DPy_LIMITED_API=0x030b0000', '-isystem', foreign_python / (is_windows ? 'include' : 'include/python3.11')],
    link_args: is_windows ? foreign_python / 'libs/python3.lib' : [],
    gnu_symbol_visibility: 'inlineshidden',
    name_prefix: '',
    name_suffix: is_windows ? 'pyd' : 'abi3.so',
    install: true,
    install_dir: python.get_install_dir() / 'xplinear/_kernel',
  )
endif
