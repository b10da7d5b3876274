import gzip
import io
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from scipy import io as scipy_io
from scipy import sparse

from ssp_coll import UsageError
from ssp_mf._data import blocks
from ssp_mf._data.columns import Wanted
from ssp_mf._data.ratings import last_of_each_pair
from ssp_mf._data.read import read

ROWS = [(1, 10, 4.5), (2, 10, -2.0), (12, 10, 0.0), (2, 3, 3.0), (1, 7, 1.5), (12, 7, 5.0)]
CLEAN = sorted((str(user), str(item), rating) for user, item, rating in ROWS)
USERS, ITEMS, RATINGS = map(list, zip(*ROWS, strict=True))
MATRIX = sparse.coo_array((RATINGS, (USERS, ITEMS)))
BANNER = "%%MatrixMarket matrix coordinate real general\n"


def lines(form, head=""):
    rows = (form.format(u=u, i=i, r=r, c=str(r).replace(".", ",")) for u, i, r in ROWS)
    return head + "".join(row + "\n" for row in rows)


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def zipped(members):
    def write(stream):
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return written(write)


def as_parquet(**columns):
    return written(lambda stream: parquet.write_table(pa.table(columns), stream))


def as_npz(matrix):
    return written(lambda stream: sparse.save_npz(stream, matrix))


def triples(ratings):
    users, items = ratings.user_ids.to_pylist(), ratings.item_ids.to_pylist()
    return [(users[user], items[item], value) for user, item, value in ratings.records.tolist()]


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    path = tmp_path_factory.mktemp("reader") / "ratings"

    def parse(content, *columns, rating_optional=False):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path, Wanted(columns, rating_optional))

    return parse


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 64)


CSV = lines("{u},{i},{r},964982703", "userId,movieId,rating,timestamp\n")
FILMS = {
    f"training_set/mv_{film:07}.txt": f"{film}:\n"
    + "".join(f"{u},{r},2005-09-06\n" for u, i, r in ROWS if i == film)
    for film in set(ITEMS)
} | {"README": "Hello", "probe.txt": "3:\n2\n", "movie_titles.txt": "3,1997,A film\n"}
FORMS = {
    "csv": CSV,
    "no header": lines("{u},{i},{r}"),
    "no last newline": CSV.rstrip(),
    "tabs": lines("{u}\t{i}\t{r}\t881250949"),
    "colons": lines("{u}::{i}::{r}::978300760"),
    "colons with header": lines("{u}::{i}::{r}", "UserID::MovieID::Rating\n"),
    "spaces": lines("{u} {i} {r}"),
    "aligned": lines("  {u:4} \t{i:4}   {r} ", "user item rating\n"),
    "pipes": lines("{u}|{i}|{r}"),
    "padded": lines('{u} , "{i}", {r}', "user , item, rating\n"),
    "semicolons": lines('"{u}";"{i}";"{c}"', '"User-ID";"ISBN";"Book-Rating"\n'),
    "semicolons, no header": lines("{u};{i};{c}"),
    "excel's hint": lines("{u};{i};{c}", "sep=;\nuser;item;rating\n"),
    "quoted decimal commas": lines('{u},{i},"{c}"'),
    "reordered": lines("{r},x,{i},{u}", "RATING,note,Item ID,user_id\n"),
    "index column": lines("0,{u},{i},{r}", ",user,item,rating\n"),
    "one unknown name": lines("{u},{i},{r}", "user,wine,rating\n"),
    "ids as floats": lines("{u}.0,{i}.0,{r}"),
    "title": "Ratings, exported 2024-05-01\n\n" + CSV,
    "title of numbers": "2024 ratings 1 to 5\n" + CSV,
    "padded title": "My ratings,,,\n,,,\n" + CSV,
    "title with a quote": 'The "best ratings\n' + CSV,
    "title, no header": lines("{u}\t{i}\t{r}", "My ratings\n"),
    "comments": lines("{u} {i} {r}", "% bip weighted\n% 6 3 3\n"),
    "empty rows": lines("{u},{i},{r}\n\n,,\n , ,\n,\n  ", "user,item,rating\n"),
    "trailing delimiter": lines("{u},{i},{r},", "user,item,rating\n"),
    "trailing delimiter, no header": lines("{u}\t{i}\t{r}\t881250949\t"),
    "reviews": lines('{u},{i},{r},"Good,\n""very"""', "user,item,rating,review\n"),
    "inches": lines('{u},{i},a 5" screen,{r}', "user,item,note,rating\n"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    **{
        encoding: CSV.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "gzip": gzip.compress(CSV.encode("utf-16")),
    "zip": zipped({"a.txt": CSV, "README": "Hello", "__MACOSX/._a.txt": "\0"}),
    "movielens zip": zipped({"ml/movies.csv": "1,a", "ml/ratings.csv": CSV}),
    "netflix": "10:\n1,4.5,2005-09-06\n2,-2,2005-05-13\n12,0,2005-10-19\n3:\n2,3,2005-12-26\n"
    "7:\n1,1.5,2004-05-03\n12,5,2005-11-17\n",
    "netflix zip": zipped(FILMS),
    "matrix market": written(lambda stream: scipy_io.mmwrite(stream, MATRIX.tocsr()[1:, 1:])),
    "parquet": as_parquet(Rating=RATINGS, item=pa.array(ITEMS, pa.float64()), userId=USERS),
    "parquet of categories": as_parquet(
        user=pa.array(map(str, USERS)).dictionary_encode(), item=ITEMS, rating=RATINGS
    ),
    **{f"npz {form}": as_npz(MATRIX.asformat(form)) for form in ("coo", "csr", "csc")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_file(parse, form):
    ratings = last_of_each_pair(parse(FORMS[form]))
    assert sorted(triples(ratings)) == CLEAN
    assert np.array_equal(ratings.records, last_of_each_pair(parse(CSV)).records)


@pytest.mark.parametrize("form", ["reviews", "netflix", "empty rows", "aligned", "crlf", "inches"])
def test_rows_survive_block_boundaries(parse, small_blocks, form):
    assert sorted(triples(parse(FORMS[form]))) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
def test_ids_are_text(parse, encoding):
    rows = [("Zoë", "007", 1.0), ("NA", "7", 2.0), (str(2**70), "Café au lait", 3.0)]
    assert triples(parse("".join(f"{u},{i},{r}\n" for u, i, r in rows).encode(encoding))) == rows


def test_columns_override_detection(parse):
    unknown = lines("{r},{i},{u}", "a,b,c\n")
    assert sorted(triples(parse(unknown, "C", "b", "a"))) == CLEAN
    assert sorted(triples(parse(unknown, "3", "2", "1"))) == CLEAN
    assert sorted(triples(parse(lines("x,{r},y,{i},{u}"), "5", "4", "2"))) == CLEAN
    assert (
        sorted(triples(parse(lines("{i},{u},{r}", "user,item,rating\n"), "2", "1", "3"))) == CLEAN
    )


@pytest.mark.parametrize(
    "text", ["user,item\nann,b\n", "item;user\nb;ann\n", "ann,b\n", "ann b\n", "b,ann\n"]
)
def test_pairs_need_no_rating(parse, text):
    columns = ("2", "1") if text == "b,ann\n" else ()
    [(user, item, value)] = triples(parse(text, *columns, rating_optional=True))
    assert (user, item) == ("ann", "b") and np.isnan(value)


def test_no_pair_is_taken_for_a_title(parse):
    with pytest.raises(UsageError, match="line 1: "):
        parse("ann,b\n1,2\n3,4\n", rating_optional=True)


def test_symmetric_matrix_is_mirrored(parse):
    text = BANNER.replace("general", "symmetric") + "2 2 2\n1 1 5\n2 1 3\n"
    assert sorted(triples(parse(text))) == [("1", "1", 5), ("1", "2", 3), ("2", "1", 3)]


def test_entries_of_one_cell_add_up_as_in_scipy(parse):
    matrix = sparse.coo_array(([2, 0, 3], ([1, 2, 1], [1, 1, 1])))
    text = BANNER + f"{10**12} 1 3\n1 1 2\n2 1 0\n1 1 3\n"
    for content in (as_npz(matrix), text):
        assert triples(parse(content)) == [("1", "1", matrix.toarray()[1, 1]), ("2", "1", 0)]


@pytest.mark.parametrize("folder", ["prize", "prize/training_set"])
def test_a_folder_with_a_file_for_each_film(tmp_path, folder):
    zipfile.ZipFile(io.BytesIO(zipped(FILMS))).extractall(tmp_path / "prize")
    assert sorted(triples(read(tmp_path / folder, Wanted()))) == CLEAN


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_or_a_rare_level_is_read(parse, seed):
    random = np.random.default_rng(seed)
    plays = np.ceil(random.pareto(1, 2000))
    clicks_and_purchases = random.choice([1, 10], 2000, p=[0.97, 0.03])
    for values in (plays, clicks_and_purchases):
        ids = np.arange(2000)
        assert len(parse(as_parquet(user=ids, item=ids, rating=values)).records) == 2000


@pytest.mark.parametrize(
    ("strays", "expected"),
    [
        ([-99], "line 51: the rating -99 is far"),
        ([11, 804.5, 15], "line 52: the rating 804.5 is far"),
        ([400, 401, 804.5], "line 53: the rating 804.5 is far from the others, most of which are"),
        ([99] * 5, "(one of 5 that are)"),
    ],
)
def test_strays_among_the_ratings_are_pointed_out(parse, capsys, strays, expected):
    ratings = [*[1, 2, 3, 4, 5] * 10, *strays, *[1, 2, 3, 4, 5] * 40]
    text = "".join(f"{n},1,{rating}\n" for n, rating in enumerate(ratings))
    assert len(parse(text).records) == len(ratings)
    assert expected in capsys.readouterr().err
    parse(CSV)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("banner", [BANNER.lower(), BANNER.upper(), "\n" + BANNER])
def test_a_matrix_banner_in_any_case(parse, banner):
    assert triples(parse(banner + "2 2 1\n2 1 3\n")) == [("2", "1", 3.0)]


def short_array():
    header = {"descr": "<f8", "fortran_order": False, "shape": (2**30,)}
    claim = written(lambda stream: np.lib.format.write_array_header_1_0(stream, header))
    return zipped({"format.npy": claim, "shape.npy": claim, "data.npy": claim})


REFUSALS = {
    "empty": ("", "it is empty"),
    "blank": ("\n \n", "it is empty"),
    "header only": ("user,item,rating\n", "no ratings"),
    "nan": (CSV + "\n1,2,NaN,0\n", "line 9: the rating 'NaN' is not a number"),
    "infinite": (CSV + "1,2,1e999,0\n", "line 8: .* beyond the limit"),
    "word": (CSV + "1,2,good,0\n", "line 8: the rating 'good'"),
    "word first": ("1,2,good\n1,3,4\n", "line 1: the rating 'good'"),
    "word first, text ids": ("u1,i2,good\nu1,i3,4\n", "line 1: "),
    "nan first, text ids": ("ann,tea,NaN\nbob,tea,4\n", "line 1: "),
    "short first": ("1,2\n1,3,4\n1,4,4\n", "line 1: .* 2 fields"),
    "short first, text ids": ("ann,tea\nbob,tea,4\nbob,rye,4\n", "line 1: "),
    "late header": ("ann,tea,4\nuser,item,rating\nbob,tea,4\n", "line 2: the rating 'rating'"),
    "short": (CSV + "1,2\n", "line 8: '1,2' has 2 fields where 4"),
    "no rating": (CSV + "1,2,,0\n", "line 8: the rating is missing"),
    "no user": (CSV + " ,2,3,0\n", "line 8: the user is missing"),
    "after reviews": (FORMS["reviews"] + "1,2,x,y\n", "line 14: the rating 'x'"),
    "open quote": (CSV + '1,2,3,"0\n1,3,3,0\n', "line 8: a quote is not closed"),
    "thousands comma": ('1,2,"1,234"\n1,3,7\n', "line 1: .* thousands"),
    "thousands point": ("1;2;4,5\n1;3;1.234\n", "line 2: .* thousands"),
    "bare decimal commas": (lines("{u},{i},{c}"), "line 1: .*column 4 .*--columns"),
    "time third": (lines("{u},{i},964982703,{r}"), "line 1: .*looks like a time.*--columns"),
    "wide": (lines("{u},{i},{r},1,2"), "5 columns and no header.*--columns"),
    "unknown names": (lines("{u},{i},{r}", "a,b,c\n"), "line 1: .*no column for 'user'"),
    "two ratings": (lines("{u},{i},{r},1", "user,item,score,stars\n"), "more than one"),
    "no rating column": (lines("{u},{i},1", "user,item,timestamp\n"), "no column for 'rating'"),
    "two columns": ("1,2\n3,4\n", "line 1: .*3 columns"),
    "long line": (CSV + "9" * 200_000, "line 8: .*longer than the limit"),
    "binary": (b"\x7fELF\2\1\1\0" + bytes(range(256)), "binary"),
    "cut gzip": (gzip.compress(CSV.encode())[:-9], "Cannot read"),
    "cut zip": (FORMS["zip"][:-30], "Cannot read"),
    "cut parquet": (FORMS["parquet"][:-30], "Cannot read"),
    "two files": (zipped({"a.csv": CSV, "b.csv": CSV}), "a.csv, b.csv"),
    "xlsx": (zipped({"[Content_Types].xml": ""}), "spreadsheet"),
    "netflix row": ("1:\n5,3,2005-01-01\n2:\n6,x,2005-01-01\n", "line 4: the rating 'x'"),
    "total": (CSV + "\nTotal,4761,804.5,\n", "line 9: the rating 804.5 is far from the others"),
    "total after reviews": (FORMS["reviews"] + "Total,6,80,\n", "line 14: the rating 80 is far"),
    "parquet total": (
        as_parquet(user=[*USERS, 0], item=[*ITEMS, 6], rating=[*RATINGS, 80]),
        "row 7: the rating 80 is far",
    ),
    "netflix total": (FORMS["netflix"] + "0,80,\n", "line 10: the rating 80 is far"),
    "film": (zipped({**FILMS, "mv_0000011.txt": "11:\n1,x,\n"}), "mv_0000011.txt, line 2: .*'x'"),
    "film without head": (
        zipped({**FILMS, "z/mv_0000011.txt": "1,2,\n"}),
        "11.txt, line 1: the item",
    ),
    "no matrix size": (BANNER + "% nothing\n", "Cannot read"),
    "matrix value": (BANNER + "5 5 1\n1 1 4x\n", "line 3: the rating '4x'"),
    "cut matrix": (BANNER + "5 5 2\n1 1 1\n", "line 2: it declares 2 entries, but has 1"),
    "outside matrix": (BANNER + "%\n5 5 2\n1 1 1\n1 6 1\n", "line 5: the index '6'"),
    "pattern": (BANNER.replace("real", "pattern") + "1 1 1\n1 1\n", "line 1: the kind"),
    "parquet null": (as_parquet(user=[1, 2], item=[1, 1], rating=[1, None]), "row 2: the rating"),
    "npz nan": (as_npz(sparse.csr_array([[1, np.nan]])), "row 0, column 1: the rating"),
    "short npz": (short_array(), "Cannot read"),
    "dense npz": (written(lambda stream: np.savez(stream, x=[1])), "not a sparse matrix"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_names_file_place_and_cause(parse, case):
    content, expected = REFUSALS[case]
    with pytest.raises(UsageError, match=expected) as refusal:
        parse(content)
    assert "/ratings" in str(refusal.value) and "\n" not in str(refusal.value)


def test_line_is_right_in_a_later_block(parse, small_blocks):
    with pytest.raises(UsageError, match="line 101: the rating 'x'"):
        parse("1,2,3\n\n" * 50 + "1,2,x\n")
    with pytest.raises(UsageError, match="line 51: the line is longer"):
        parse("1,2,3\n" * 50 + "9" * 200_000 + ",2,3\n")
    with pytest.raises(UsageError, match="line 151: the rating 150 is far"):
        parse("1,2,3\n\n ,\n" * 50 + "Total,50,150\n")


IDS = st.text('ab01é ,;"\t:', min_size=1, max_size=5).filter(lambda text: text == text.strip())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.tuples(IDS, IDS, st.integers(-20, 20).map(lambda n: n / 4)), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_quoted_rows_read_back_and_the_last_of_a_pair_stays(parse, rows, delimiter, end):
    rows = rows + [(user, item, rating + 1) for user, item, rating in rows[::2]]
    quoted = [['"' + str(field).replace('"', '""') + '"' for field in row] for row in rows]
    ratings = parse(end.join(map(delimiter.join, [["user", "item", "rating"], *quoted])))
    assert triples(ratings) == rows
    last = {(user, item): rating for user, item, rating in rows}
    assert sorted(triples(last_of_each_pair(ratings))) == sorted((*k, v) for k, v in last.items())


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(form=st.sampled_from(sorted(FORMS)), place=st.floats(0, 1), noise=st.binary(max_size=3))
def test_damage_is_read_or_refused_and_never_a_crash(parse, form, place, noise):
    content = FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form]
    at = int(place * len(content))
    try:
        assert np.isfinite(parse(content[:at] + noise + content[at + 1 :]).records["value"]).all()
    except UsageError as error:
        assert error.code == "E108"
