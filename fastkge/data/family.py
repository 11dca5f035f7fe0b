"""`family`: a kinship graph with readable names, generated from a seed."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import TypeVar

T = TypeVar("T")

_GIVEN_NAMES = (
    "Ada Bea Cleo Dana Elif Freya Gita Hana Ines Jia Kira Lena Mei Nora Olga Priya Rosa Sara Tara Uma Vera "
    "Wanda Yara Zoe",
    "Arun Ben Carl Dev Emil Finn Gus Hugo Ivan Jon Kofi Leo Milo Nils Omar Pablo Raj Sami Theo Umar Vik "
    "Wei Yuri Zeno",
)
_SURNAMES = (
    "Abara Berg Costa Diaz Evans Fujita Gupta Haddad Ito Jansen Kim Lopez Moreau Novak Okafor Park Quinn "
    "Rossi"
)
_GENERATIONS = 4
_COUPLES = 18  # in each generation that has children

# What a woman and a man are to their kin.
_SPOUSE = ("wife_of", "husband_of")
_PARENT = ("mother_of", "father_of")
_CHILD = ("daughter_of", "son_of")
_SIBLING = ("sister_of", "brother_of")
_GRANDPARENT = ("grandmother_of", "grandfather_of")
_GRANDCHILD = ("granddaughter_of", "grandson_of")
_PARENTS_SIBLING = ("aunt_of", "uncle_of")
_SIBLINGS_CHILD = ("niece_of", "nephew_of")
_COUSIN = ("cousin_of", "cousin_of")


@dataclass(eq=False)
class _Person:
    name: str
    surname: str
    sex: int  # 0 for a woman, 1 for a man: an index into the pairs above
    parents: tuple["_Person", ...] = ()
    children: list["_Person"] = field(default_factory=list)

    def siblings(self) -> list["_Person"]:
        return [child for parent in self.parents[:1] for child in parent.children if child is not self]

    def grandparents(self) -> list["_Person"]:
        return [grandparent for parent in self.parents for grandparent in parent.parents]


def family_triples(seed: int = 0) -> list[tuple[str, str, str]]:
    """Sorted triples such as (Ada_Berg, mother_of, Leo_Costa), over four generations."""
    triples = set()
    for person in _people(seed):
        for relative, is_to_relative, relative_is in _kin(person):
            triples.add((person.name, is_to_relative[person.sex], relative.name))
            triples.add((relative.name, relative_is[relative.sex], person.name))
    return sorted(triples)


def _kin(person: _Person) -> Iterator[tuple[_Person, tuple[str, str], tuple[str, str]]]:
    for child in person.children[:1]:
        yield child.parents[1 - person.sex], _SPOUSE, _SPOUSE
    for sibling in person.siblings():
        yield sibling, _SIBLING, _SIBLING
    for grandparent in person.grandparents():
        yield grandparent, _GRANDCHILD, _GRANDPARENT
    for parent in person.parents:
        yield parent, _CHILD, _PARENT
        for elder in parent.siblings():
            yield elder, _SIBLINGS_CHILD, _PARENTS_SIBLING
            for cousin in elder.children:
                yield cousin, _COUSIN, _COUSIN


def _people(seed: int) -> list[_Person]:
    # Of the generator's methods, Python promises the same numbers in every version only for `random()`.
    draw = random.Random(seed).random
    people: dict[str, _Person] = {}

    def shuffled(items: list[T]) -> list[T]:
        return sorted(items, key=lambda _: draw())

    def born(surname: str, sex: int, parents: tuple[_Person, ...] = ()) -> _Person:
        names = [f"{given}_{surname}" for given in shuffled(_GIVEN_NAMES[sex].split())]
        name = next(name for name in names + [f"{name}_II" for name in names] if name not in people)
        people[name] = _Person(name, surname, sex, parents)
        for parent in parents:
            parent.children.append(people[name])
        return people[name]

    generation = [born(surname, sex) for surname in _SURNAMES.split() for sex in (0, 1)]
    for _ in range(_GENERATIONS - 1):
        children, couples = [], 0
        for one, other in shuffled(list(combinations(generation, 2))):
            single = not (one.children or other.children)
            related = one.surname == other.surname or set(one.grandparents()) & set(other.grandparents())
            if single and not related and one.sex != other.sex and couples < _COUPLES:
                couples += 1
                parents = (one, other) if other.sex else (other, one)
                children += [
                    born(parents[1].surname, int(draw() * 2), parents) for _ in range(3 + int(draw() * 4))
                ]
        generation = children
    return list(people.values())
