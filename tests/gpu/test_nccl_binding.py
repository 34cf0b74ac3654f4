"""The ctypes binding against NCCL's own wheel, which loads without a GPU."""

import ctypes
import pathlib
import shutil
import subprocess
import sysconfig

import pytest

from tensorlink._gpu import nccl

WHEEL = pathlib.Path(sysconfig.get_path("purelib"), "nvidia", "nccl")
pytestmark = [
    pytest.mark.skipif(not WHEEL.exists(), reason="needs the nvidia-nccl wheel, which `make test-all` installs"),
    pytest.mark.slow,
]


def test_the_library_that_is_loaded_gives_its_version_ids_and_errors(script):
    program = script(
        """
        import ctypes, importlib.metadata, os
        from tensorlink._gpu import nccl
        os.environ.update(NCCL_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
        if not torch.version.cuda:
            assert "no NCCL library" in nccl.torchs_nccl.__wrapped__()
            ctypes.CDLL(sys.argv[2])
        library = nccl.torchs_nccl()
        [wheel] = [each for each in importlib.metadata.distributions() if each.name.startswith("nvidia-nccl")]
        assert nccl.version_text(library.version) == wheel.version
        ids = {library.unique_id(), library.unique_id()}
        assert [len(each) for each in ids] == [128, 128]
        calls = [("connect", ids.pop(), 0), ("post", None, True, [(0, 1)] * 2, 0, 0), ("is_busy", None)]
        for call, *arguments in calls:
            try:
                getattr(library, call)(*arguments)
            except nccl.NcclError as error:
                print(str(error).splitlines()[0])
        """,
        str(WHEEL / "lib" / "libnccl.so.2"),
    )
    lines = [program.line() for _ in range(3)]
    assert program.finish()[0] == 0
    assert "cuda error" in lines[0] and "invalid argument" in lines[1] and "invalid argument" in lines[2]


PROTOTYPES = {
    "ncclGetVersion": "int*",
    "ncclGetUniqueId": "ncclUniqueId*",
    "ncclCommInitRankConfig": "ncclComm_t*, int, ncclUniqueId, int, ncclConfig_t*",
    "ncclCommGetAsyncError": "ncclComm_t, ncclResult_t*",
    "ncclCommAbort": "ncclComm_t",
    "ncclSend": "const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t",
    "ncclRecv": "void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t",
}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_layouts_constants_and_prototypes_match_the_header(tmp_path):
    config = nccl.Config.non_blocking()
    facts = [
        f"ncclSuccess == {nccl.SUCCESS} && ncclInProgress == {nccl.IN_PROGRESS} && ncclUint8 == {nccl.UINT8}",
        f"sizeof(ncclUniqueId) == {ctypes.sizeof(nccl.UniqueId)} && _Alignof(ncclUniqueId) == 1",
        f"offsetof(ncclConfig_t, commName) == {config.size}",  # the first field that we leave out
        f"defaults.magic == {config.magic}u && defaults.version >= {config.version} && !defaults.netName",
    ]
    for name, _ in nccl.Config._fields_:
        field = getattr(nccl.Config, name)
        facts.append(f"offsetof(ncclConfig_t, {name}) == {field.offset} && sizeof defaults.{name} == {field.size}")
        if name not in ("size", "magic", "version", "blocking", "maxCTAs", "netName"):
            facts.append(f"defaults.{name} == {getattr(config, name)}")
    for name, arguments in nccl.SIGNATURES.items():
        facts.append(f"__builtin_types_compatible_p(__typeof__(&{name}), ncclResult_t (*)({PROTOTYPES[name]}))")
        pairs = zip(PROTOTYPES[name].split(", "), arguments, strict=True)
        facts += [f"sizeof({c_type}) == {ctypes.sizeof(ours)}" for c_type, ours in pairs]
    checks = "".join(f'if (!({fact})) puts("{fact}");\n' for fact in facts)
    (tmp_path / "cuda_runtime.h").write_text("#include <stddef.h>\ntypedef struct stream* cudaStream_t;\n")
    (tmp_path / "cuda_fp16.h").touch()
    (tmp_path / "check.c").write_text(
        "#include <stdio.h>\n#include <nccl.h>\n"
        f'int main(void) {{ ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;\n{checks} puts("checked"); }}'
    )
    subprocess.run(["cc", "-I.", f"-I{WHEEL / 'include'}", "check.c", "-o", "check"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "check"], capture_output=True, text=True).stdout == "checked\n"
