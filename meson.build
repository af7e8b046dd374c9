# No language is declared here: without a compiler the package installs with no kernel.
project(
  'xplinear',
  meson_version: '>=1.3',
  default_options: [
    'buildtype=release',
    'cpp_std=c++17',
    'warning_level=2',
    # Free-threaded Python lacks this limited API, and meson-python asks only this option.
    'python.allow_limited_api=' + run_command(
      find_program('python', 'python3'),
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
    exclude_files: ['_kernel/_xplinear_kernel.abi3.so'],
  )
endif

# Each has a header of its name in csrc/isa, and a row in csrc/isa/sets.hpp.
avx2 = ['-mavx2', '-mfma', '-mf16c']
instruction_sets = {
  'x86_64': {'avx2': avx2, 'avx512': avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']},
  'aarch64': {'neon': []},
}.get(host_machine.cpu_family(), {})
# These add only integer tiles to a set: [that set, more flags, an instruction of theirs].
integer_extensions = {
  'x86_64': {
    'avxvnni': ['avx2', [], '%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0'],
    'avx512vnni': ['avx512', ['-mavx512vnni'], 'vpdpbusd %%zmm0, %%zmm0, %%zmm0'],
  },
  'aarch64': {'neondot': ['neon', ['-march=armv8.2-a+dotprod'], 'sdot v0.4s, v0.16b, v0.16b']},
}.get(host_machine.cpu_family(), {})

buildable = (
  instruction_sets.keys().length() > 0
  and host_machine.system() != 'windows'
  and add_languages('cpp', native: false, required: get_option('kernel'))
)
if buildable
  cpp = meson.get_compiler('cpp')
  buildable = cpp.version().version_compare(cpp.get_id() == 'gcc' ? '>=11' : '>=12')
endif
if buildable and get_option('python_package')
  headers = python.dependency(required: false)
  buildable = headers.found() and cpp.has_header('Python.h', dependencies: headers)
endif
if not get_option('kernel').require(buildable).allowed()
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
emulation = []
if get_option('emulate')
  assert('avx2' in instruction_sets, 'Only the x86 instruction sets are emulated.')
  add_project_arguments('-DXPLINEAR_EMULATED', language: 'cpp')
  intrinsics = meson.project_source_root() / 'tests/kernel/emulated_intrinsics.hpp'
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
  # With an assembler that is too old for it, an extension has the tiles of its set.
  is_known = cpp.compiles('void f() { asm("@0@" ::); }'.format(extension[2]), args: flags, name: name)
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
libraries += static_library(
  'shared_by_all_sets',
  [
    'csrc/formats/transposing.cpp',
    'csrc/runtime/affinity.cpp',
    'csrc/runtime/machine.cpp',
    'csrc/runtime/pool.cpp',
    'csrc/runtime/team.cpp',
  ],
  dependencies: [dependency('threads'), dependency('dl')],
  include_directories: 'csrc',
  gnu_symbol_visibility: 'hidden',
)
# The libraries call into each other, so they are linked whole.
kernel = declare_dependency(link_whole: libraries, include_directories: 'csrc')

if get_option('python_package')
  python.extension_module(
    '_xplinear_kernel',
    'csrc/python/module.cpp',
    dependencies: kernel,
    limited_api: '3.11',
    install: true,
    subdir: 'xplinear/_kernel',
  )
else
  test('native', executable('native_test', 'tests/kernel/native_test.cpp', dependencies: kernel), timeout: 900)
endif
