"""`train`, which learns one method or chooses among several."""
