import { figure } from '../measure.ts';
import { meetsTarget, type Row, ratioOf } from './report.ts';

const [WIDTH, LEFT, RIGHT, TOP, LINE] = [860, 350, 790, 56, 24];
const TICKS = [0.25, 0.5, 1, 2, 5, 10, 20, 50];

function x(ratio: number) {
  const [least, most] = [TICKS[0], TICKS.at(-1)!];
  const share = Math.log(Math.min(most, Math.max(least, ratio)) / least) / Math.log(most / least);
  return Math.round(LEFT + share * (RIGHT - LEFT));
}

const text = (at: number, y: number, anchor: string, content: string) =>
  `<text x="${at}" y="${y}" text-anchor="${anchor}">${content}</text>`;

/** For each metric a bar to its worst variant's ratio, a dot for each variant, and a mark at its target. */
export function chart(rows: Row[]) {
  const titles = [...new Set(rows.filter((row) => row.factor || row.atMost).map((row) => row.title))];
  const bottom = TOP + titles.length * LINE;
  const grid = TICKS.flatMap((tick) => [
    `<path d="M${x(tick)} ${TOP}V${bottom}" stroke="${tick === 1 ? '#555' : '#ddd'}"/>`,
    text(x(tick), bottom + 16, 'middle', `${tick}x`),
  ]);
  const bars = titles.flatMap((title, index) => {
    const variants = rows.filter((row) => row.title === title);
    const ratios = variants.map((row) => ratioOf(row)!);
    const [worst, { factor }, y] = [Math.min(...ratios), variants[0], TOP + index * LINE + LINE / 2];
    return [
      text(LEFT - 10, y + 4, 'end', title),
      `<path d="M${x(1)} ${y}H${x(worst)}" stroke="${variants.every(meetsTarget) ? '#6aa9d8' : '#e8a15a'}" stroke-width="14"/>`,
      ...ratios.map((ratio) => `<circle cx="${x(ratio)}" cy="${y}" r="2.5" fill="#234"/>`),
      ...(factor ? [`<path d="M${x(factor)} ${y - 10}v20" stroke="#000" stroke-width="2"/>`] : []),
      text(WIDTH - 10, y + 4, 'end', `${figure(worst)}x`),
    ];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${bottom + 28}" font-family="sans-serif" font-size="12">`,
    '<title>How many times better than Yurthub</title>',
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<text x="10" y="22" font-size="15" font-weight="bold">How many times better than Yurthub</text>`,
    text(
      10,
      42,
      'start',
      'Bar and figure: the worst encoding and port. Dots: each of them. Black mark: the target. Orange: a miss.',
    ),
    ...grid,
    ...bars,
    '</svg>\n',
  ].join('\n');
}
