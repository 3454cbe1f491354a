"""Small templates that cover the language. Each runs with VARIABLES."""

VARIABLES = {
    "text": "  Grüße, wide\tworld\n日本語 it's <b> ",
    "numbers": [3, 1, 2, 3],
    "people": [
        {"name": "bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "Cy", "age": 4},
        {"name": "al", "age": 30, "pet": None},
    ],
    "schema": {"type": "array", "items": {"z": 1.0, "a": [True, None, {}], "é\n": 'q"\x7f😀\x01'}},
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7.5 % 2, 7.5 // 2, 2 ** 3 ** 2, -2 ** 2, 2 ** -1
1_000, 1.0, 1e3, 1e16, 1e15, 1.5e-5, 0.0001, 0.1 + 0.2, -0.0, true + 1, +3
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 == true, 'a' < 'b', [1, 2] < [1, 3], [1] <= [1, 0], (1,) == [1]
0 or '' or 'x', 1 and [] and 2, not 1 == 2, not none, 1 if 0 else 2 if 0 else 3, 1 if 0
'a' ~ 1 ~ none ~ missing ~ [1], 'ab' * 2, 2 * [0], 'a' * -1, [1] + [2], (1,) + (2,), 'a' 'b'
'a' in 'cat', 2 in numbers, 'type' in schema, 5 not in numbers, 1 in missing, '' in ''
'\x41\u00e9\U0001F600\101\n\t\\\'\"', "it's", 'say "x"', '\'"', '\u200b\x80\xa0', '}}', '%}'
{'a': {'b': 1}}, {1: 2, 'k': (), 1: 3,}, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, [missing], schema
numbers[0], numbers[-1], numbers[9], numbers.1, [[1, 2]].0.1, text[4], text[-2], none.x, 5[0]
numbers[1:], numbers[:-1], numbers[::-1], numbers[3:0:-2], numbers[-9:9], numbers[2:1], ''[::-1]
text[2:7], text[::-1], text[-6::2], text[:0], text[99:], text[5:1:-1]
schema.type, schema['items'].z, schema.items is callable, schema.nothing is defined
schema.get('type'), schema.get('x'), schema.get('x', 1), schema.keys() | list
schema.values() | list, schema.items() | list, schema.copy() == schema
numbers.count(3), numbers.index(2), dict(a=1), dict([('a', 1)], b=2), dict(schema, type=0).type
text.strip(), text.lstrip(), text.rstrip(), text.strip(' G>'), '\x1c\u3000a\u180e'.strip()
text.split(), text.split(' '), text.split(None, 1), text.split('日', maxsplit=1), ''.split(',')
text.rsplit(' ', 2), text.rsplit(None, 1), 'aaa'.rsplit('aa'), 'a\r\nb\n\nc\u2028'.splitlines()
text.startswith('  G'), text.endswith(('x', ' ')), text.find('語'), text.rfind('e'), text.find('?')
text.replace('e', 'É'), text.replace(' ', '', 2), 'aé'.replace('', '-'), text.count('e')
text.upper(), text.lower(), 'éA b'.capitalize(), text.title(), '-'.join(['a', 'b'])
'abc'.removeprefix('a'), 'abc'.removesuffix('bc'), 'abc'.removesuffix('x')
'{} {{}} {}'.format(1, 'a'), '{1}{0}{k}'.format(1, 2, k=3), '%s=%d%%' % ('a', 1), '%s' | format(2)
schema | tojson, text | tojson, [1e100, -0.0, (1,)] | tojson, {1: 2, none: 3} | tojson
schema | tojson(indent=2), schema | tojson(indent='\t'), [[]] | tojson(indent=0)
schema | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))
text | trim, none | trim, missing | trim, text | length, missing | length, schema | count
text | upper, text | lower, text | title, 'aB' | capitalize, 12 | replace(1, 3), 1.5 | string
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ')
'' | indent(first=true), 'a\r\nb' | indent(0)
missing | default('x'), none | default('x'), '' | d('x', true), missing | default
'12' | int, ' -3.9 ' | int, 'x' | int(7), 2.9 | int, none | int, '1.5' | float, 2 | float, -2 | abs
text | e, '<' + ('<' | safe), ('<' | safe) ~ '<', ('<' | e | e) + '&' | string
numbers | first, numbers | last, [] | first, 'ab' | list, schema | list, 'ab' | reverse
numbers | reverse | list, numbers | sort, numbers | sort(true), numbers | unique | list
numbers | min, numbers | max, numbers | sum, people | sum('age'), people | max(attribute='age')
numbers | join, numbers | join(', '), people | join('/', attribute='name'), missing | join
people | map(attribute='name') | map('upper') | list, none | map('upper') | list
people[::2] | map(attribute='pet.kind', default='-') | list, ['a'] | map('replace', 'a', 'b') | list
people | selectattr('pet') | list, people | rejectattr('age', 'equalto', 30) | list
people | selectattr('pet', 'defined') | list | length, numbers | select('>', 1) | list
numbers | reject('odd') | list, [0, 1] | select | list, 'true' if [] | select else 'false'
people | sort(attribute='name'), people | sort(attribute='name', case_sensitive=true)
schema | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), schema | items | list
missing | items | list, missing | list, missing == missing, missing == none
4 is divisibleby 2, 3 is odd, 3 is not even, 1 is in numbers, 1 is sameas true, 2 is gt(1)
dict(schema, **{'type': 1}).type, range(*[1, 3]) | list, 'ab' | replace(*'bc')
range(3) | list, range(1, 10, 4) | list, range(3, 0, -1) | list, range(0) | length
strftime_now('%d %b %Y') | length, strftime_now is defined, tools, documents, add_generation_prompt
"""

TESTS = "defined undefined none boolean true false integer float number string mapping iterable"

STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\nc\n",
    "a\r\n\t{# note #}\r\nb  {% if true %} c {% endif %}  \rd\n\n",
    "  {% if true %}a \n {%- endif -%} \n b {{- 1 -}} \n c {#- x -#} d\n {{ 2 }}\n",
    "a\n  {%+ if true +%}\nb\n{% endif %}\n  {% if true %}  {% endif %}\n {#+ x +#}\n",
    "{ {{ '{{' }} } {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\n {%- raw -%} a {%- endraw %}",
    "{% for n in numbers %}{% if n > 2 %}a{% elif n > 1 %}b{% else %}c{% endif %}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0,"
    " loop.first, loop.last, loop.length, loop.previtem, loop.nextitem }}{% endfor %}",
    "{% for n in missing %}a{% else %}b{% endfor %}"
    "{% for c in 'aé' %}{{ c }},{% else %}x{% endfor %}",
    "{% for n in numbers %}{% if n == 1 %}{% continue %}{% elif n == 2 %}{% break %}{% endif %}"
    "{{ n }}{% endfor %}{% for n in numbers %}{% break %}{% else %}else{% endfor %}",
    "{% for k, v in schema.items() %}{% for j in [1, 2] %}{{ loop.index }}{% endfor %}"
    "{{ k, loop.index }}{% endfor %}{% for a, (b, c) in [[1, 'xy']] %}{{ c }}{% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x, n }}",
    "{% if true %}{% set a, b = 1, 2 %}{% endif %}{% set text = text | trim %}{{ a, b, text }}",
    "{% set ns = namespace(sum=0) %}{% for n in numbers %}{% set ns.sum = ns.sum + n %}"
    "{% set ns.last = n %}{% endfor %}{{ ns.sum, ns['last'], ns.other, namespace({'a': 1}).a }}",
    "{% set x | trim | upper %} a{% set y = 1 %}{{ y }} {% endset %}{{ x, y }}",
    "{% filter upper | replace('A', 'b') %}a{{ 'c' }}{% endfilter %}",
    "{% generation %}{% set x = 1 %}a{{ x }}{% endgeneration %}{{ x }}",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c, late, n }}{% endmacro %}{% set late = 1 %}"
    "{% for n in [1] %}{{ f('x') }}{{ f(1, c=2) | length }}{{ f() }}{% endfor %}",
    "{% macro count(n) %}{{ n }}{{ count(n - 1) if n }}{% endmacro %}{{ count(40) }}",
    f"{{% for x in [missing, none, true, false, 1, 1.5, '', [], {{}}, [] | select] %}}"
    f"{{{{ {', '.join(f'x is {test}' for test in TESTS.split())}, x is sequence }}}}{{% endfor %}}",
]

SNIPPETS = [f"{{{{ {line} }}}}" for line in EXPRESSIONS.strip().splitlines()] + STATEMENTS

# Jinja fails on these, and so must we.
FAILURES = [
    "{{ missing.x }}",
    "{{ missing + 1 }}",
    "{{ missing() }}",
    "{{ missing | tojson }}",
    "{{ 'a' + 1 }}",
    "{{ 'a' + none }}",
    "{{ 1 < 'a' }}",
    "{{ 1 in none }}",
    "{{ 1 in 'a' }}",
    "{{ 1 // 0 }}",
    "{{ none | length }}",
    "{{ numbers | select | length }}",
    "{{ numbers[::0] }}",
    "{{ numbers.append(1) }}",
    "{{ text.__class__.mro() }}",
    "{{ range(100001) }}",
    "{% for x in none %}{% endfor %}",
    "{% set a, b = [1] %}",
    "{% set schema.type = 1 %}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% if true %}",
    "{% break %}",
    "{{ 1 + }}",
    "{{ (1 }}",
    "{{ 'a }}",
]
