import 'reflect-metadata';
import { KeyObject, randomBytes, webcrypto } from 'node:crypto';
import { isIP } from 'node:net';
import { AsnConvert } from '@peculiar/asn1-schema';
import {
  GeneralName,
  GeneralSubtree,
  GeneralSubtrees,
  id_ce_nameConstraints,
  NameConstraints,
} from '@peculiar/asn1-x509';
import * as x509 from '@peculiar/x509';
import type { Made, Order } from './make.ts';

const signingAlgorithm = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };

/** A node with no battery boots in 1970, and nobody can visit it to renew anything. */
const ALWAYS = { notBefore: new Date(0), notAfter: new Date('9999-12-31T23:59:59Z') };

function newKeys(): Promise<webcrypto.CryptoKeyPair> {
  return webcrypto.subtle.generateKey(signingAlgorithm, true, ['sign', 'verify']);
}

function subjectOf({ commonName, organizations }: Order): x509.JsonName {
  return [...organizations.map((organization) => ({ O: [organization] })), { CN: [commonName] }];
}

function alternativeNames(names: readonly string[] = []): x509.Extension[] {
  const typed = names.map((value): x509.JsonGeneralName => ({ type: isIP(value) ? 'ip' : 'dns', value }));
  return typed.length > 0 ? [new x509.SubjectAlternativeNameExtension(typed)] : [];
}

function nameConstraints(names: readonly string[] = []): x509.Extension {
  const subtrees = names.map((name) => {
    const base = isIP(name) ? { iPAddress: `${name}/${isIP(name) === 4 ? 32 : 128}` } : { dNSName: name };
    return new GeneralSubtree({ base: new GeneralName(base) });
  });
  const constraints = new NameConstraints({ permittedSubtrees: new GeneralSubtrees(subtrees) });
  return new x509.Extension(id_ce_nameConstraints, true, AsnConvert.serialize(constraints));
}

async function makeCsr(order: Order, keys: webcrypto.CryptoKeyPair): Promise<string> {
  const request = { name: subjectOf(order), extensions: alternativeNames(order.names), keys, signingAlgorithm };
  return (await x509.Pkcs10CertificateRequestGenerator.create(request)).toString('pem');
}

/** The CA's key ends with this process, so pods that trust the CA trust what it signs here and nothing else. */
async function makeChain(order: Order, keys: webcrypto.CryptoKeyPair): Promise<string> {
  const caKeys = await newKeys();
  const ca = await x509.X509CertificateGenerator.createSelfSigned({
    ...ALWAYS,
    // Verifiers look an issuer up by name, and a pod may still hold an earlier CA.
    name: [{ CN: [`${order.commonName} CA ${randomBytes(4).toString('hex')}`] }],
    keys: caKeys,
    signingAlgorithm,
    extensions: [
      new x509.BasicConstraintsExtension(true, order.crossSign ? 1 : 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
      await x509.SubjectKeyIdentifierExtension.create(caKeys.publicKey),
      nameConstraints(order.names),
    ],
  });
  const leaf = await x509.X509CertificateGenerator.create({
    ...ALWAYS,
    subject: subjectOf(order),
    issuer: ca.subjectName,
    publicKey: keys.publicKey,
    signingKey: caKeys.privateKey,
    signingAlgorithm,
    extensions: [
      new x509.BasicConstraintsExtension(false, undefined, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
      new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
      await x509.SubjectKeyIdentifierExtension.create(keys.publicKey),
      await x509.AuthorityKeyIdentifierExtension.create(caKeys.publicKey),
      ...alternativeNames(order.names),
    ],
  });
  const chain = [leaf, ca];
  if (order.crossSign) {
    const { subjectName: subject, publicKey, extensions } = new x509.X509Certificate(order.crossSign);
    const cross = await x509.X509CertificateGenerator.create({
      ...ALWAYS,
      subject,
      issuer: ca.subjectName,
      publicKey,
      signingKey: caKeys.privateKey,
      signingAlgorithm,
      extensions: [...extensions, await x509.AuthorityKeyIdentifierExtension.create(caKeys.publicKey)],
    });
    chain.push(cross);
  }
  return chain.map((certificate) => certificate.toString('pem')).join('\n');
}

const order: Order = JSON.parse(process.argv[2] as string);
const keys = await newKeys();
const made: Made = {
  pem: `${await (order.make === 'csr' ? makeCsr : makeChain)(order, keys)}\n`,
  key: KeyObject.from(keys.privateKey).export({ type: 'pkcs8', format: 'pem' }) as string,
};
process.stdout.write(JSON.stringify(made));
