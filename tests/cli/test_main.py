import subprocess
import sys

import pytest


def test_importing_the_cli_imports_no_heavy_dependency():
    code = "import sys, htrkit.cli; print({'torch', 'numpy', 'h5py', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_inspecting_a_dataset_does_not_import_torch(dataset_directory):
    code = (
        "import sys, htrkit, htrkit.reporting.run_summary; htrkit.inspect(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, dataset_directory], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("import missing", "missing: no such file"),
        ("import .", "contains no ALTO"),
        ("export missing -o out", "no such dataset"),
        ("inspect .", "not a dataset"),
        ("pretrain mae", "no dataset under data/"),
        ("pretrain mea DATA", "did you mean mae?"),
        ("pretrain mae DATA --size huge", "unknown size"),
        ("pretrain mae DATA --set optimiser.lrr=1", "did you mean optimiser.lr?"),
        ("pretrain mae DATA --set width=64", "ambiguous"),
        ("pretrain mae DATA --set batch=0", "an integer from 1"),
        ("pretrain mae DATA --set lr", "KEY=VALUE"),
        ("pretrain mae DATA --set encoder.heads=3", "32 or 64"),
        ("pretrain mae DATA --steps 5 --minutes 1", "give one of them"),
        ("pretrain mae DATA --steps 0", "above 0"),
        ("pretrain mae DATA --device cuda:99", "no GPU 99"),
        ("pretrain mae DATA --config none.toml", "none.toml"),
        ("pretrain mae DATA --init missing", "no such run"),
        ("probe DATA DATA", "not a run"),
        ("probe random DATA --head lstm", "did you mean bilstm?"),
        ("report", "no run there"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_write_nothing(
    run_cli, dataset_directory, tmp_path, command, expected_message
):
    result = run_cli(*(dataset_directory if argument == "DATA" else argument for argument in command.split()))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_message in result.stderr
    assert not list(tmp_path.iterdir())


def test_doctor_reports_the_selected_kernels_and_the_reasons(run_cli):
    report = run_cli("doctor", "--device", "cpu", "--json").json()
    assert (report["kernels"], report["default_size"]) == ("torch", "tiny")
    assert "the device is cpu" in report["kernel_reasons"]["attention"]
    assert report["versions"]["torch"] in run_cli("doctor").stdout
