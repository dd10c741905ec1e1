"""The admin API describes itself, to anyone who may read the status."""

import pytest

from support.product import Product
from support.simulator import Simulator

pytestmark = pytest.mark.slow


def test_the_document_needs_no_token_and_says_which_routes_do():
    with Simulator() as engine, Product(engine.url, config={"admin_token": "a-token"}) as product:
        paths = product.get("/api/openapi.json")["paths"]
        assert product.request("GET", "/api/reports/x").status_code == 401
        # FastAPI's documentation pages would load scripts from other hosts.
        assert {product.request("GET", page).status_code for page in ("/docs", "/redoc")} == {404}
    assert "security" not in paths["/api/status"]["get"]
    for route in paths["/api/pause"]["post"], paths["/api/reports/{identifier}"]["get"]:
        assert route["security"] == [{"admin_token": []}]
    body = paths["/api/pause"]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"]["properties"].keys() == {"engine", "for", "reason"}
    names = [route["operationId"] for methods in paths.values() for route in methods.values()]
    assert len(names) == len(set(names))
