# No language is declared here: without a compiler the package installs with no kernel.
project(
  'xplinear',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'cpp_std=c++17', 'warning_level=2'],
)

if get_option('python_package')
  python = import('python').find_installation(pure: false)
  install_subdir(
    'src/xplinear',
    install_dir: python.get_install_dir(),
    install_tag: 'python-runtime',
    exclude_directories: ['__pycache__', '_backends/__pycache__', '_kernel/__pycache__', '_kernel/cpp'],
    exclude_files: ['_kernel/_xplinear_kernel.abi3.so'],
  )
endif

avx2 = ['-mavx2', '-mfma', '-mf16c']
instruction_sets = {
  'x86_64': {'avx2': avx2, 'avx512': avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']},
  'aarch64': {'neon': []},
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
# GCC would compile each tile twice, once for a stride of 1, for no gain.
add_project_arguments(cpp.get_supported_arguments('-fno-version-loops-for-strides'), language: 'cpp')
sources = 'src/xplinear/_kernel/cpp'
libraries = [
  static_library('pool', sources / 'pool.cpp', dependencies: dependency('threads'), gnu_symbol_visibility: 'hidden'),
]
foreach name, flags : instruction_sets
  libraries += static_library(
    name,
    sources / 'kernels.cpp',
    cpp_args: flags + ['-DXPLINEAR_KERNELS=' + name + '_kernels'],
    gnu_symbol_visibility: 'hidden',
  )
endforeach
# The kernels call into the pool, so the pool is linked whole.
kernel = declare_dependency(link_whole: libraries, include_directories: sources)

if get_option('python_package')
  python.extension_module(
    '_xplinear_kernel',
    sources / 'module.cpp',
    dependencies: kernel,
    limited_api: '3.11',
    install: true,
    subdir: 'xplinear/_kernel',
  )
else
  test('native', executable('native_test', 'tests/kernel/native_test.cpp', dependencies: kernel), timeout: 900)
endif
