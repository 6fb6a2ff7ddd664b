import operator_table


def test_the_operator_table_is_current():
    assert operator_table.PAGE.read_text() == operator_table.updated_page(), "run tools/operator_table.py"
