import json

from fastcrop.cli import main


def test_quick_prints_a_table_and_writes_the_measurements(tmp_path, capsys):
    file = tmp_path / "results.json"
    suites = ["ss2d", "scan", "attention", "backbone"]
    assert main(["bench", "--quick", "--only", *suites, "--device", "cpu", "--json", str(file)]) == 0
    record, text = json.loads(file.read_text()), capsys.readouterr().out

    assert {result["suite"] for result in record["results"]} == set(suites)
    for result in record["results"]:
        assert result["name"] in text
        assert result["backend"] == "cpu"
        assert result["ours"]["peak_bytes"] > 0
        assert result["peers"] or result["suite"] == "backbone"
        assert [note for note in result["notes"] if "cores take" not in note] == []
    assert record["machine"]["torch"] in text
    assert "cores take" in text


def test_an_unwritable_file_is_named_before_any_case_runs(tmp_path, capsys):
    assert main(["bench", "--quick", "--json", str(tmp_path / "missing" / "results.json")]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert "results.json" in output.err
