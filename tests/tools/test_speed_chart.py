from tools import speed_chart


def test_the_fastest_matching_peer_of_each_case_counts():
    results = [
        {
            "suite": "a",
            "name": "job",
            "ours": 2.0,
            "peers": {"slow": 9.0, "quick": 6.0, "fastcrop, off": 1.0},
        },
        {"suite": "b", "name": "job", "ours": 1.0, "peers": {"quick": 1.0}},
    ]
    assert speed_chart.speed_ups(speed_chart.Line("", "", "a", peers="slow|quick"), results) == [3.0]


def test_the_readme_shows_the_committed_results(pytestconfig):
    assert speed_chart.CHART.read_text() == speed_chart.chart()
    assert speed_chart.table() in (pytestconfig.rootpath / "README.md").read_text()
