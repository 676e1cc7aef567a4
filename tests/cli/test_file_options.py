import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ocl_recur import PoolClassifier, load
from ocl_recur.streams import Scenario
from ocl_recur.streams.files import read_frame


def read_predictions(directory):
    return [None if pd.isna(label) else label for label in pd.read_parquet(f"{directory}/trace.parquet")["y_pred"]]


def test_every_command_detects_encoding(run_cli_ok, sales_frame):
    shops = ["Zürich", "Málaga", "Besançon"] * 200
    sales_frame.assign(shop=shops, guess=shops).to_csv("win.csv", index=False, encoding="cp1252")
    assert "cp1252" in run_cli_ok("run win.csv --label sold --method finetune --out out").err
    assert "cp1252" in run_cli_ok("export win.csv --out rows.csv").err
    assert "cp1252" in run_cli_ok("score win.csv --label shop --prediction guess --out scored").err
    run_cli_ok("predict out win.csv --out predictions.csv")
    assert all(pd.read_csv(name)["shop"].tolist() == shops for name in ("rows.csv", "predictions.csv"))
    assert Scenario(source={"file": "win.csv", "label": "shop"}).classes == sorted(set(shops))


@pytest.mark.parametrize("option_source", ["options", "config"])
def test_format_options_apply_to_training_and_later_files(run_cli_ok, option_source):
    with pd.ExcelWriter("book.xlsx") as writer:
        for sheet, scale in (("notes", 1), ("data", 2)):
            rows = [[f"{scale * row}.312" if row % 5 else "-999", "ab"[row % 2]] for row in range(1, 40)]
            pd.DataFrame(rows).to_excel(writer, sheet_name=sheet, header=False, index=False)
    Path("run.toml").write_text('source = "book.xlsx"\nsheet = "data"\nheader = false\ndecimal = ","\nmissing = -999')
    source = (
        "run.toml" if option_source == "config" else "book.xlsx --sheet data --no-header --decimal , --missing -999"
    )
    run_cli_ok(f"export {source} --out rows.parquet")
    run_cli_ok(f"run {source} --method finetune --out out")
    run_cli_ok("predict out book.xlsx --out predictions.parquet")
    for name in ("rows.parquet", "predictions.parquet"):
        np.testing.assert_array_equal(pd.read_parquet(name)["column 1"][:5], [2312, 4312, 6312, 8312, np.nan])


def test_config_lists_apply_when_command_line_omits_them(run_cli_ok, sales_frame):
    Path("run.toml").write_text('source = "sales.csv"\nlabel = "sold"\ndrop = ["at", "season"]')
    run_cli_ok("export run.toml --out rows.csv")
    assert list(pd.read_csv("rows.csv")) == ["price", "shop", "sold"]


def test_sample_weights_are_passed_to_model(run_cli_ok, sales_frame):
    sales_frame = sales_frame[["price", "sold"]].assign(worth=np.where(sales_frame["sold"] == "yes", 20, 1))
    sales_frame.to_csv("worth.csv", index=False)
    run_cli_ok("run worth.csv --label sold --weight worth --out out")
    header = "@relation r\n@attribute price real\n@attribute sold {no,yes}\n@data\n"
    Path("worth.arff").write_text(header + "".join(f"{x},{y},{{{w}}}\n" for x, y, w in sales_frame.to_numpy()))
    run_cli_ok("run worth.arff --out weka")
    unweighted, weighted = (
        PoolClassifier().prequential(sales_frame[["price"]], sales_frame["sold"], w=w)
        for w in (1, sales_frame["worth"])
    )
    assert read_predictions("out") == read_predictions("weka") == weighted.y_pred.tolist() != unweighted.y_pred.tolist()


def test_categorical_column_is_not_parsed_as_numbers(run_cli_ok):
    """Parsed as numbers, the versions 1.1 and 1.10 would be equal."""
    versions = np.random.default_rng(0).choice(["1.1", "1.10"], 400)
    frame = pd.DataFrame({"x": 0, "version": versions, "y": np.where(versions == "1.1", "old", "new")})
    frame.to_csv("all.csv", index=False)
    frame.drop(columns="version")[:20].to_csv("earlier.csv", index=False)
    run_cli_ok("run earlier.csv --out earlier")
    for output_directory, from_option in (("new", ""), ("later", "--from earlier")):
        run_cli_ok(f"run all.csv --categorical version {from_option} --out {output_directory}")
        assert json.loads(Path(output_directory, "metrics.json").read_text())["accuracy"] > 0.8
        assert load(f"{output_directory}/checkpoint.safetensors").predict_one({"x": 0, "version": "1.10"}) == "new"


def test_saved_classes_determine_label_spelling(run_cli_ok):
    model = PoolClassifier()
    model.learn_many([{"x": 1.0}, {"x": 2.0}], ["NA", "Europe"])
    model.save("model")
    Path("more.csv").write_text("x,y\n1,NA\n2,EUROPE\n")
    run_cli_ok("run more.csv --label y --from model --out out")
    assert load("out/checkpoint.safetensors").classes == ["Europe", "NA"]


@pytest.mark.parametrize("cells", ["5% 5", "12.5 7% 8%", "5％ 0.05", "5 " * 70_000 + "5%"], ids=len)
def test_mixed_percentages_and_plain_numbers_raise(cells, tmp_path):
    (path := tmp_path / "rates.csv").write_text("rate,y\n" + ",a\n".join([*cells.split(), ""]), encoding="utf-8")
    with pytest.raises(ValueError, match="has no % sign"):
        read_frame(path)
    path.write_text("rate,y\n0,a\n5%,a\n0.0,a\n")
    assert read_frame(path)["rate"].tolist() == [0, 0.05, 0]
