"""Shipped tests, which use the public interface only: pytest --pyargs pytest_accelbench.suite"""
