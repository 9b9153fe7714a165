from tests.pairs.page import PAGE, render
from tests.pairs.servers import WORKING, covering, each_pair_alone
from tests.pairs.table import VARIANTS


def test_the_page_is_that_of_the_table():
    assert PAGE.read_text() == render(), "run `make features-page`"


def test_the_covering_servers_have_every_working_pair_and_every_variant():
    setups = covering()
    assert {pair for setup in setups for pair in setup.pairs} == set(WORKING)
    assert {variant for setup in setups for variant in setup.variants} == set(VARIANTS)


def test_a_pair_alone_has_no_third_feature():
    assert [setup.pairs for setup in each_pair_alone()] == [[pair] for pair in WORKING]
