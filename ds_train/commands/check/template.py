"""The page's markup, for Jinja with escaping on, and its style."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f5f4f1; --card: #fff; --ink: #1d2025; --soft: #636a75; --line: #e3e1dc;
  --loss: #127a4b; --loss-back: #cdf0dc; --mask: #6a3fc4; --mask-back: #e6dcfb;
  --bad: #b8321f; --bar: #4a7fd4;
}
@media (prefers-color-scheme: dark) { :root {
  --page: #14161a; --card: #1e2127; --ink: #e7e9ed; --soft: #9ba3b0; --line: #31363f;
  --loss: #5fd39a; --loss-back: #174630; --mask: #bfa3ff; --mask-back: #40306b;
  --bad: #ff8f7d; --bar: #5f93e6;
} }
* { box-sizing: border-box }
body {
  margin: 0 auto; padding: 24px 28px 60px; max-width: 1320px; overflow-wrap: anywhere;
  background: var(--page); color: var(--ink); font: 14px/1.5 system-ui, sans-serif;
}
h1 { margin: 0; font-size: 24px } h2 { margin: 26px 0 10px; font-size: 17px }
h3 { margin: 0 0 8px; font-size: 14px } p { margin: 0 } a { color: inherit; text-decoration: none }
code, pre, .text { font: 12.5px/1.65 ui-monospace, "DejaVu Sans Mono", monospace }
pre { margin: 0; white-space: pre-wrap }
.soft, th, figcaption, article header { color: var(--soft); font-size: 12px; font-weight: 400 }
.good { color: var(--loss) } .bad { color: var(--bad) }
.box, article {
  padding: 12px 14px; background: var(--card); border: 1px solid var(--line); border-radius: 10px;
}
.grid { display: grid; gap: 12px; --least: 360px;
  grid-template-columns: repeat(auto-fit, minmax(min(var(--least), 100%), 1fr)) }
.grid + .grid, .grid + .box, .box + .grid, table + p, .change { margin-top: 12px }
.figures { --least: 170px; margin-top: 16px } .figures b { display: block; font-size: 22px }
.cards { grid-template-columns: repeat(auto-fill, minmax(min(var(--least), 100%), 1fr));
  --least: 190px } .cards.wide { --least: 290px }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: 3px 0 3px 14px; text-align: right; vertical-align: baseline; white-space: nowrap }
tr > :first-child, td.words { text-align: left; white-space: normal }
tr > :first-child { padding-left: 0 } tr + tr td { border-top: 1px solid var(--line) }
.buckets { max-height: 340px; overflow: auto }
.total { font-weight: 600 } td.chart { width: 45% }
.bar { display: flex; height: 10px; overflow: hidden; border-radius: 3px }
.bar i { min-width: 2px; background: var(--bar) }
.gauge { height: 20px; margin: 10px 0; background: var(--line); border-radius: 5px }
.gauge i, .dot { background: hsl(calc(215 + var(--n) * 137) 55% 56%) }
.dot { display: inline-block; width: 9px; height: 9px; margin-right: 7px; border-radius: 2px }
.change { padding: 6px 10px; border-left: 3px solid var(--bar); background: var(--page) }
.change code { display: block; user-select: all }
article { min-width: 0; display: flex; flex-direction: column; gap: 8px }
/* A long name loses its start, as names differ at their end. */
article header { overflow: hidden; white-space: nowrap; text-overflow: ellipsis; direction: rtl;
  text-align: left; color: var(--ink); font-weight: 600 }
article footer { margin-top: auto }
.images { display: flex; gap: 8px } figure { margin: 0; min-width: 0 }
.images img { display: block; height: 150px; max-width: 100%; object-fit: contain }
.wide .images { flex-wrap: wrap } .wide .images img { height: 120px }
img { border-radius: 4px; border: 1px solid var(--line) }
img.small { image-rendering: pixelated } img.loss { border: 3px solid var(--loss) }
.text { max-height: 380px; overflow: auto; white-space: pre-wrap }
.text img { height: 56px; margin: 2px; vertical-align: middle }
span.loss { background: var(--loss-back); box-shadow: 0 2px var(--loss) }
span.masked { background: var(--mask-back); box-shadow: 0 2px var(--mask) }
.heading { display: block; margin-top: 6px; color: var(--soft); }
.note { margin: 0 3px; padding: 0 7px; border: 1px solid var(--soft); border-radius: 9px;
  color: var(--soft); font: 11px/1.5 system-ui, sans-serif; display: inline-block }
.legend { margin: -6px 0 10px } .legend span { padding: 0 4px; color: var(--ink) }
"""

PAGE = """\
{% macro image(piece) %}
<img src="{{ piece.url }}" alt="An image of {{ piece.size | join(' by ') }} pixels" \
title="{{ piece.size | join('x') }} {{ piece.note }}" \
class="{{ 'loss' if piece.has_loss }} {{ 'small' if piece.size | max < 100 }}">
{%- endmacro %}
{% macro flowing(piece) %}
{% if piece.url %}{{ image(piece) }}\
{% elif piece.is_heading %}<b class="heading">{{ piece.note }}</b>{% else %}
<span class="{{ 'masked' if piece.is_masked else 'loss' if piece.has_loss }}">\
{{ piece.text }}</span>
{%- if piece.note %}<span class="note">{{ piece.note }}</span>{% endif %}
{% endif %}
{% endmacro %}
{% set pieces = cards | map(attribute='pieces') | sum(start=[]) %}
{% set recipe = need.zero.recipe %}
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ need.zero.recipe_name }}: ds-train check</title>
<style>{{ style | safe }}</style>
</head>
<body>
<h1>{{ need.zero.recipe_name }}</h1>
<p class="soft">ds-train check &middot; {{ recipe.family }} &middot; {{ report.layout }}</p>

<nav class="grid figures">
<a class="box" href="#model"><b>{{ need.meta_model.count(true) | rounded }}</b>
  trained parameters<p class="soft">{{ need.meta_model.count(false) | rounded }} frozen</p></a>
<a class="box" href="#model"><b>{{ need.on_gpu | bytes }}</b> per GPU, estimated
  {% if not need.fits %}<p class="soft bad">does not fit</p>
  {% elif need.gaps %}<p class="soft bad">with parts left out</p>
  {% else %}<p class="soft good">fits</p>{% endif %}</a>
<a class="box" href="#data"><b>{{ data.planner.epoch_size | number }}</b> samples
  <p class="soft">from {{ data.sources | length }} source(s)</p></a>
<a class="box" href="#data"><b>{{ report.length | steps }}</b> steps of {{ report.batch }}
  <p class="soft">{{ data.steps_per_epoch() | steps }} per epoch</p></a>
<a class="box" href="#skipped">
  <b class="{{ 'bad' if report.skipped }}">{{ report.num_skipped | number }}</b> skipped
  <p class="soft">{{ report.num_read | number }} read in full</p></a>
</nav>

<h2 id="model">Model and memory</h2>
<div class="grid">
<section class="box"><h3>Parameters</h3><table>
<tr><th>part<th>trained<th>frozen
{% for name, trained, frozen in report.parts %}
<tr class="{{ 'total' if name == 'total' }}">
  <td>{{ name }}<td>{{ trained | number }}<td>{{ frozen | number }}
{% endfor %}
</table>
{% for line in report.weights %}
<p class="soft">{{ 'Weights: ' if loop.first }}{{ line | name }}</p>
{% endfor %}
</section>
<section class="box"><h3>Memory per GPU, estimated</h3>
<p class="{{ 'good' if need.fits and need.fits_host else 'bad' }}">{{ report.verdict }}</p>
{% for caveat in report.caveats %}<p class="bad">{{ caveat | name }}</p>{% endfor %}
{% set whole = [need.on_gpu, need.gpus.room] | max %}
<div class="bar gauge">
{% for item in need.items %}{% if not item.is_offloaded %}
<i style="--n: {{ loop.index0 }}; width: {{ (item.num_bytes / whole) | percent }}"></i>
{% endif %}{% endfor %}
</div>
<table>
{% for item in need.items %}
<tr><td><i class="dot" style="--n: {{ loop.index0 }}"></i>{{ item.name }}
  {% if item.is_offloaded %}<span class="note">on the host</span>{% endif %}
  <td>{{ item.num_bytes | bytes }}
{% endfor %}
<tr class="total"><td>per GPU<td>{{ need.on_gpu | bytes }}
</table>
{% for gap in need.gaps %}<p class="bad">Left out. {{ gap | name }}</p>{% endfor %}
</section>
{% if report.reasons %}
<section class="box"><h3>Chosen</h3>
{% for reason in report.reasons %}<p>{{ reason | name }}</p>{% endfor %}
</section>
{% endif %}
<section class="box"><h3>Memory per host, estimated</h3>
<table>
{% for item in need.host_items %}<tr><td>{{ item.name }}<td>{{ item.num_bytes | bytes }}
{% endfor %}
</table>
<p>{{ report.host_verdict }}</p>
<p>Disk: {{ report.disk }}.</p>
{% for label, text in (report.cluster.rows if report.cluster else ()) %}
{% if label %}</section>
<section class="box"><h3>{{ label }}</h3>
{% endif %}
<p>{{ text | trim | name }}</p>
{% endfor %}
</section>
{% if report.remedies %}
<section class="box"><h3>{{ report.advice_title }}</h3>
{% for change, outcome in report.advice %}
<p class="change"><code>{{ change }}</code><span class="soft">{{ outcome }}</span></p>
{% endfor %}
</section>
{% endif %}
</div>

{% if cards %}
<h2 id="samples">The first {{ cards | length }} samples</h2>
<p class="soft legend">
{% if cards[0].is_raw %}
In training order, as they are stored: the family has no <code>show</code>.
{% else %}
In training order, as the model will see them.
{% if pieces | selectattr('has_loss') | rejectattr('is_masked') | first is defined %}
<span class="loss">Green</span> carries loss.
{% endif %}
{% if pieces | selectattr('is_masked') | first is defined %}
<span class="masked">Purple</span> is masked, and carries loss.
{% endif %}
{% endif %}
</p>
{% set common = cards | map(attribute='common') | sum(start=[]) | unique | list %}
{% for piece in common %}
<p class="soft legend">{{ piece.note }}{{ ' ' ~ loop.index if common | length > 1 }},
before the captions: <code>{{ piece.content }}</code></p>
{% endfor %}
<div class="grid cards {{ 'wide' if pieces | length > 2 * cards | length }}">
{% for card in cards %}
<article>
{% set key = card.planned.visit.key | name %}
<header title="{{ key }} in {{ card.planned.visit.shard | string | name }}">\
<bdi dir="ltr">{{ key }}</bdi></header>
{% for are_images, run in card.runs %}
{% if are_images %}
<div class="images">{% for piece in run %}<figure>{{ image(piece) }}
<figcaption>{{ piece.size | join('x') }}{{ ', ' ~ piece.note if piece.note }}</figcaption></figure>
{% endfor %}</div>
{% else %}
<div class="text">{% for piece in run %}{{ flowing(piece) }}{% endfor %}</div>
{% endif %}
{% endfor %}
<footer class="soft">step {{ card.planned.step }} &middot;
{% if data.sources | length > 1 %}{{ card.source }} &middot; {% endif %}
{% for piece in card.common if common | length > 1 %}
{{ piece.note | lower }} {{ common.index(piece) + 1 }} &middot;
{% endfor %}
{% if card.planned.visit.settings.loss_weight != 1 %}
loss weight {{ '%g' % card.planned.visit.settings.loss_weight }} &middot;
{% endif %}
{{ card.planned.cost.tokens | number }} tokens</footer>
</article>
{% endfor %}
</div>
{% endif %}

<h2 id="data">Data</h2>
<section class="box"><table>
<tr><th>source<th>samples<th>in an epoch<th>shards<th>share of the mix
{% for source in data.sources %}
<tr><td>{{ source.name }} <span class="soft">{{ source.path | name }}</span>
  <td>{{ source.num_samples | number }} <span class="soft">{{ source.left_out | name }}</span>
  <td>{{ source.epoch_size | number }}<td>{{ source.shards | length | number }}
  <td>{{ (source.weight / data.sources | sum(attribute='weight')) | percent }}
{% endfor %}
{% for source in data.validation %}
<tr><td>{{ source.name }} <span class="soft">{{ source.path | name }}</span>
  <td>{{ source.num_samples | number }}<td><td>{{ source.shards | length | number }}<td>validation
{% endfor %}
</table>
<p class="soft">{{ report.packing }}.</p>
</section>
<div class="grid">
{% for group, counts in groups.items() %}
<section class="box buckets"><h3>{{ group }}
  <span class="soft">{{ counts.total() | number }} of the first
  {{ data.survey.num_drawn | number }}</span></h3><table>
{% for bucket, count in counts.items() %}
<tr><td>{{ bucket }}<td>{{ count | number }}<td class="chart"><div class="bar">
  <i style="width: {{ (count / counts.values() | max) | percent }}"></i></div>
{% endfor %}
</table></section>
{% endfor %}
</div>

{% for line in data.remarks %}
<p class="bad">{{ line | name }}</p>
{% endfor %}
<h2 id="skipped">Skipped samples</h2>
<section class="box">
<p class="soft">{{ 'None.' if not report.skipped }} {{ report.scope }}</p>
{% for group in report.skipped[:200] %}
<details class="change" {{ 'open' if group | length <= 5 }}>
<summary><b>{{ group | length | number }}</b> &middot; {{ group[0].reason | name }}</summary>
{% for skip in group[:200] %}
<p><code>{{ skip.key | name }}</code><span class="soft">in {{ skip.shard | name }}
{{- ': ' ~ skip.reason | name if skip.reason != group[0].reason }}</span></p>
{% endfor %}
{% if group | length > 200 %}<p class="soft">and {{ group[200:] | length }} more</p>{% endif %}
</details>
{% endfor %}
{% if report.skipped | length > 200 %}<p class="soft">The rarer reasons are left out.</p>{% endif %}
</section>

<h2 id="recipe">The resolved recipe</h2>
<pre class="box">{{ report.recipe_text }}</pre>
</body>
</html>
"""
